"""Every check on one chunk of images, for every model in an audit."""

from collections.abc import Callable, Sequence

import numpy as np

from ..datasets.cifar_c import CifarC
from ..runtime.schema import InputShape
from .assault import Assault, attack_all
from .corruption import score_corrupted
from .options import Options
from .sampling import Chunk
from .subject import Subject, originals
from .tally import Values

# The twin keeps every activation for the backward pass, so its batch shrinks as the images grow.
_BATCH_PIXELS = 128 * 32 * 32


def twin_batch(shape: InputShape) -> int:
    return max(4, min(128, _BATCH_PIXELS // (shape.height * shape.width)))


def chunk_size(shape: InputShape) -> int:
    """Larger than a batch, so that the few images that need long attacks can share one."""
    return min(250, 4 * twin_batch(shape))


def measure(
    subjects: Sequence[Subject],
    chunk: Chunk,
    options: Options,
    published: CifarC | None = None,
    announce: Callable[[Subject, str], None] = lambda subject, stage: None,
) -> list[Values]:
    """All randomness follows from the seed and the chunk, so a resumed audit ends as an unbroken one would."""
    same = originals(subjects)
    subjects = list(dict.fromkeys(same.values()))
    attack_seed, *path_seeds = np.random.SeedSequence([options.seed, int(chunk.indices[0])]).spawn(1 + len(subjects))
    for subject, seed in zip(subjects, path_seeds, strict=True):
        subject.rng = np.random.default_rng(seed)
    parts = [[_clean(subject, chunk) for subject in subjects]]
    if "corruption" in options.terms.checks:
        announce(subjects[0], "corruptions")
        parts.append(score_corrupted(subjects, chunk, options.terms.effort, options.seed, published))
    if options.attacked:
        seed, batch = int(attack_seed.generate_state(1)[0]), twin_batch(chunk.shape)
        assaults = [Assault(subject, chunk.images, chunk.labels, options, seed, batch) for subject in subjects]
        attack_all(assaults, announce)
        parts.append([assault.finish() for assault in assaults])
    merged = [{name: rows for part in own for name, rows in part.items()} for own in zip(*parts, strict=True)]
    return [merged[subjects.index(original)] for original in same.values()]


def _clean(subject: Subject, chunk: Chunk) -> Values:
    scores, answers = subject.score(chunk.images, chunk.labels), subject.answers(chunk.images)
    return {"label": chunk.labels.numpy(), "clean": scores, "clean answer": answers}
