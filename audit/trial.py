"""Trying a line-up on a few images first: is it fed rightly, how long will it take, and can its twins be trusted?"""

from collections.abc import Callable, Sequence

from ..runtime.errors import InputError
from ..runtime.progress import Progress, Remark
from .budget import halving_eps, is_fragile
from .doubts import INPUT_STEP, about_the_eps, about_the_twin
from .estimate import in_words, seconds_an_image
from .feeding import check_feeding
from .lineup import Lineup
from .measure import chunk_size, twin_batch
from .options import Options
from .sampling import Chunk, Sampler
from .subject import originals
from .twin import UnsupportedError


def try_out(
    lineup: Lineup,
    sampler: Callable[[], Sampler],
    options: Options,
    sizes: Sequence[int],
    expected: int,
    progress: Progress,
    remark: Remark,
) -> Options:
    """Leaves its doubts on the subjects, and returns the options with their terms settled."""

    def draw(count: int) -> Chunk:
        return next(sampler().chunks(count))

    same, batch, (first, *later) = originals(lineup.subjects), twin_batch(lineup.shape), sizes
    subjects = list(dict.fromkeys(same.values()))
    reference, timed = subjects[0], draw(min(32, batch))
    if lineup.third_party:
        check_feeding(
            reference.name, reference.engine, lambda n: ((c := draw(n)).pixels, c.labels.numpy()), lineup.classes
        )
    compared = len(lineup.subjects) > 1
    # A copy of the reference cannot lose, so an attack is only for a user who wants the figure at a known eps.
    unwanted = lineup.in_vain or not options.attacked or (options.attack_is_optional and not lineup.trained_eps)
    if compared and len(subjects) == 1 and unwanted and options.terms.checks != ("adversarial",):
        options = options.unattacked("identical")
    for subject in subjects:
        try:
            if subject.twin and options.attacked:
                subject.twin.try_out(timed.images[:2], subject.draw_paths(1)[0])
        except UnsupportedError as error:
            subject.lose_twin(error)
    if lineup.input_step:
        options = options.with_terms(pixels="uint8")
    if compared and options.attack_is_optional and reference.twin and is_fragile(reference, sampler(), options.threat):
        options = options.unattacked("fragile")
    if options.attacked and options.terms.eps is None and options.terms.norm == "linf":
        options = options.with_terms(eps=lineup.trained_eps)
    guide = next((subject for subject in subjects if subject.twin), None)
    if options.attacked and options.terms.eps is None and guide is None:
        raise InputError(f"{reference.without_twin}: give --eps to run them")

    estimate = in_words(min(first, expected) * seconds_an_image(subjects, timed, options))
    grows, count = (
        later and expected > first and lineup.subjects[1:],
        f"about {expected:,}" if expected < first else f"{first:,}",
    )
    more = f" If they do not settle it, the sample grows to at most {sizes[-1]:,}." if grows else ""
    remark(f"Auditing {count} images will take {estimate}.{more}")
    if not options.attacked:
        return options

    trial = draw(min(32, max(8, first // 10)))
    for subject in subjects:
        doubts = list(about_the_twin(subject, trial, batch))
        subject.masked = bool(doubts)
        if subject.twin is None:
            remark(f"{subject.without_twin}.")
            doubts.append(subject.without_twin)
        for each in (each for each, original in same.items() if original is subject):
            each.doubts += doubts
    if guide and options.terms.eps is None:
        progress("choosing eps", 0, 1)
        some = draw(max(len(trial), chunk_size(lineup.shape) // 2))
        options = options.with_terms(eps=halving_eps(guide, some, options.threat, batch, least=lineup.input_step or 0))
        progress("choosing eps", 1, 1)
    if compared:
        reference.doubts += about_the_eps(options.threat, timed.pixels[0].size)
    if (step := lineup.input_step) and INPUT_STEP * 0.99 <= options.threat.radius < 0.99 * step:
        reference.doubts.append(f"eps is below {255 * step:.3g}/255, the step of the model's integer input")
    return options
