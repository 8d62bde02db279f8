"""Trying the models on a few images first: are they fed rightly, can twins be trusted, and how long will it take?"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..datasets import CifarC
from ..graph import UnsupportedError, twin_batch
from ..runtime.errors import InputError
from ..runtime.progress import Progress, Remark
from .attacks.budget import INPUT_STEP, about_the_eps, halving_eps, with_known_eps
from .checks import Job, seconds_an_image
from .forecast import Forecast
from .models.feeding import check_feeding
from .models.lineup import Lineup
from .models.model import ModelUnderTest, originals
from .models.twin_doubts import about_the_twin
from .options import Options
from .sampling import Chunk, Sampler, chunk_size
from .verdict.classes import ClassList


@dataclass(frozen=True)
class Trial:
    untried: Sequence[ModelUnderTest]
    models: Sequence[ModelUnderTest]
    options: Options
    images: Sampler
    sizes: Sequence[int]
    share_new: float
    """Roughly, of the images, those that the model has not seen. Only for telling the user how far there is to go."""
    classes: ClassList
    published: CifarC | None
    forecast: Forecast


def try_out(
    lineup: Lineup,
    sample: Sampler,
    options: Options,
    first_size: int,
    forecast: Forecast,
    progress: Progress,
    remark: Remark,
) -> tuple[list[ModelUnderTest], Options]:
    """The models with what it found of them, and the options with their terms settled."""
    same, compared = originals(lineup.models), len(lineup.models) > 1
    reference, few = lineup.models[0], sample.first(2)
    if lineup.third_party and not options.terms.model_labelled:
        check_feeding(
            reference.name,
            reference.engine,
            lambda n: ((c := sample.first(n)).pixels, c.labels.numpy()),
            lineup.classes,
        )
    # A copy of the reference cannot lose, so an attack is only for a user who wants the figure at a known eps.
    unwanted = lineup.in_vain or not options.attacked or (options.attack_is_optional and not lineup.trained_eps)
    if compared and len(set(same.values())) == 1 and unwanted and options.terms.checks != ("adversarial",):
        options = options.unattacked("identical")
    tried = {model: _run_once(model, few) if options.attacked else model for model in dict.fromkeys(same.values())}
    if lineup.input_step:
        options = options.with_terms(pixels="uint8")
    options = with_known_eps(options, tried[reference] if compared else None, sample, lineup.trained_eps)
    guide = next((model for model in tried.values() if model.twin), None)
    if options.attacked and options.terms.eps is None and guide is None:
        raise InputError(f"{tried[reference].without_twin}: give --eps to run them")

    timed = sample.first(min(32, 2 * twin_batch(lineup.shape)))
    forecast.estimate(_seconds_to_draw(sample) + seconds_an_image(Job(list(tried.values()), timed, options)))
    if not options.attacked:
        return list(lineup.models), options

    trial = sample.first(min(32, max(8, first_size // 10)))
    doubts = {key: list(about_the_twin(model, trial)) for key, model in tried.items()}
    for key, model in tried.items():
        tried[key] = replace(model, masked=bool(doubts[key]))
        if model.twin is None:
            remark(f"{model.without_twin}.")
            doubts[key].append(model.without_twin)
    if guide and options.terms.eps is None:
        progress("choosing eps", 0, 1)
        some = sample.first(max(len(trial), chunk_size(lineup.shape) // 2))
        options = options.with_terms(eps=halving_eps(guide, some, options.threat, least=lineup.input_step or 0))
        progress("choosing eps", 1, 1)
    models = [
        replace(
            tried[first],
            name=model.name,
            doubts=(*model.doubts, *doubts[first]),
            made_from_reference=model.made_from_reference,
        )
        for model, first in same.items()
    ]
    more = list(about_the_eps(options.threat, few.pixels[0].size)) if compared else []
    if (step := lineup.input_step) and INPUT_STEP * 0.99 <= options.threat.radius < 0.99 * step:
        more.append(f"eps is below {255 * step:.3g}/255, the step of the model's integer input")
    return [models[0].doubted(*more), *models[1:]], options


def _seconds_to_draw(sample: Sampler) -> float:
    """For each image. A large photo takes longer to decode than to classify."""
    start, count = time.perf_counter(), len(sample.first(16))
    return (time.perf_counter() - start) / count


def _run_once(model: ModelUnderTest, chunk: Chunk) -> ModelUnderTest:
    try:
        return (
            replace(model, saturation=model.twin.check_gradients(chunk.images, model.draw_path()))
            if model.twin
            else model
        )
    except UnsupportedError as error:
        return model.lacking_twin(error)
