"""Trying a line-up on a few images first: is it fed rightly, how long will it take, and can its twins be trusted?"""

from collections.abc import Callable, Sequence

from ..runtime.errors import InputError
from ..runtime.progress import Progress, Remark
from .budget import halving_eps
from .doubts import INPUT_STEP, about_the_twin, check_preprocessing
from .estimate import in_words, seconds_an_image
from .lineup import Lineup
from .measure import chunk_size, twin_batch
from .options import Options
from .sampling import Chunk
from .subject import originals

_TRIAL_IMAGES = 32
_ACCURACY_IMAGES = 64


def try_out(
    lineup: Lineup,
    draw: Callable[[int], Chunk],
    options: Options,
    sizes: Sequence[int],
    progress: Progress,
    remark: Remark,
) -> Options:
    """Leaves its doubts on the subjects, and returns the options with their terms settled."""
    subjects, batch = list(dict.fromkeys(originals(lineup.subjects).values())), twin_batch(lineup.shape)
    reference, trial = subjects[0], draw(min(_TRIAL_IMAGES, batch))
    if lineup.third_party:
        some = draw(_ACCURACY_IMAGES)
        check_preprocessing(reference.name, reference.score(some.images, some.labels), reference.engine.classes)
    if lineup.input_step:
        options = options.with_terms(pixels="uint8")
    guide = next((subject for subject in subjects if subject.twin), None)
    if options.attacked and options.terms.eps is None and guide is None:
        raise InputError(f"{reference.without_twin} and cannot choose a budget: give --eps to run them")

    first, *later = sizes
    more = (
        f" If they do not settle it, the sample grows to at most {later[-1]:,}."
        if later and lineup.subjects[1:]
        else ""
    )
    remark(f"Auditing {first:,} images will take {in_words(first * seconds_an_image(subjects, trial, options))}.{more}")
    if not options.attacked:
        return options

    for subject in subjects:
        doubts = list(about_the_twin(subject, trial))
        subject.masked = bool(doubts)
        subject.doubts += doubts
        if subject.twin is None:
            remark(f"{subject.without_twin}.")
            subject.doubts.append(subject.without_twin)
    if guide and options.terms.eps is None:
        progress("choosing eps", 0, 1)
        options = options.with_terms(eps=halving_eps(guide, draw(chunk_size(lineup.shape) // 2), options.threat, batch))
        progress("choosing eps", 1, 1)
    if (step := lineup.input_step) and INPUT_STEP * 0.99 <= options.threat.radius < 0.99 * step:
        reference.doubts.append(f"eps is below {255 * step:.3g}/255, the step of the model's integer input")
    return options
