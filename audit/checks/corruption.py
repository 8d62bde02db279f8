"""The corruption check: each image is scored on the same corrupted copies by every model."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ...datasets import CifarC
from ...perturb.corruptions import CORRUPTIONS, GROUPS, SEVERITIES, corrupt
from ...runtime.images import Pixels, fit_all, to_batch
from ...runtime.threads import in_threads
from ...runtime.verdict import Effort
from ..models.model import SCORING_PATHS
from ..result import CorruptionErrors
from ..sampling import Chunk
from .job import Job, Pace
from .results import CorruptionResults

_LIGHT_IMAGE = 2**14
"""Fewer values than this are corrupted faster on one thread."""
_COPIES: dict[Effort, int] = {"quick": 1, "standard": SEVERITIES, "full": len(CORRUPTIONS) * SEVERITIES}

Cells = NDArray[np.float32]


def measure(job: Job) -> list[CorruptionResults]:
    """An image's score is the mean over its copies, so an interval is over images and not over their copies."""
    models, chunk, effort, seed = job.models, job.chunk, job.options.terms.effort, job.options.seed
    job.announce(models[0], "corruptions")
    drawn = np.array([_draw(effort, np.random.default_rng([seed, index])) for index in chunk.indices])
    cells = np.full((len(models), len(chunk), len(CORRUPTIONS), SEVERITIES), np.nan, np.float32)
    for kinds, levels in drawn.transpose(1, 2, 0):
        copies = [
            partial(_copy, chunk, row, kinds[row], levels[row] + 1, seed, job.published) for row in range(len(chunk))
        ]
        images = torch.from_numpy(to_batch(_made(copies, chunk)))
        for scores, model in zip(cells, models, strict=True):
            # Each copy gets a path of its own, so several copies need no more than one each.
            rounds = max(1, SCORING_PATHS // _COPIES[effort])
            scores[range(len(chunk)), kinds, levels] = model.score(images, chunk.labels, rounds=rounds)
    return [CorruptionResults(scores=np.nanmean(own.astype(np.float64), axis=(1, 2)), cells=own) for own in cells]


def seconds_an_image(job: Job, paces: Sequence[Pace]) -> float:
    start, kinds = time.perf_counter(), range(len(CORRUPTIONS))
    _made([partial(_copy, job.chunk, 0, kind, 1 + kind % SEVERITIES, 0, None) for kind in kinds], job.chunk)
    a_copy = (time.perf_counter() - start) / len(kinds) + sum(pace.seconds_an_image for pace in paces)
    return _COPIES[job.options.terms.effort] * a_copy


def corrupted_copies(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Of each image, one at a random corruption and severity."""
    drawn = zip(pixels, rng.choice(CORRUPTIONS, len(pixels)), rng.integers(SEVERITIES, size=len(pixels)), strict=True)
    return np.stack([corrupt(image, name, level + 1, rng) for image, name, level in drawn])


def summarise(cells: Cells, reference: Cells) -> CorruptionErrors:
    errors, baseline = _by_corruption(cells), _by_corruption(reference)
    complete = len(errors) == len(CORRUPTIONS)
    groups = {group: [errors[name] for name in names if name in errors] for group, names in GROUPS.items()}
    relative = complete and all(baseline.values())
    return CorruptionErrors(
        by_severity={name: _by_severity(cells[:, CORRUPTIONS.index(name)]) for name in errors},
        by_corruption=errors,
        by_group={group: float(np.mean(found)) for group, found in groups.items() if found},
        mce=float(np.mean(list(errors.values()))) if complete else None,
        relative_mce=float(np.mean([errors[name] / baseline[name] for name in errors])) if relative else None,
    )


def _draw(effort: Effort, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Pairs of a corruption's position and a severity less one."""
    if effort == "quick":
        return [(CORRUPTIONS.index("gaussian_noise"), SEVERITIES - 1)]
    if effort == "standard":  # One of each severity, so that no image draws only mild or only harsh copies.
        return [(kind, level) for level, kind in enumerate(rng.permutation(len(CORRUPTIONS))[:SEVERITIES].tolist())]
    return [(kind, level) for kind in range(len(CORRUPTIONS)) for level in range(SEVERITIES)]


def _made(copies: Sequence[Callable[[], Pixels]], chunk: Chunk) -> Pixels:
    return np.stack(list(in_threads(lambda make: make(), copies, light=chunk.pixels[0].size < _LIGHT_IMAGE)))


def _copy(chunk: Chunk, row: int, kind: int, severity: int, seed: int, published: CifarC | None) -> Pixels:
    index, name = int(chunk.indices[row]), CORRUPTIONS[kind]
    if published is None:
        return corrupt(chunk.pixels[row], name, severity, np.random.default_rng([seed, index, kind, severity]))
    return fit_all(published.image(index, name, severity)[None], chunk.shape)[0]


def _by_severity(scores: Cells) -> tuple[float | None, ...]:
    drawn = (column[~np.isnan(column)] for column in scores.T)
    return tuple(1 - float(column.mean(dtype=np.float64)) if len(column) else None for column in drawn)


def _by_corruption(cells: Cells) -> dict[str, float]:
    """The mean over severities, for the corruptions that were drawn."""
    found = {name: [e for e in _by_severity(cells[:, i]) if e is not None] for i, name in enumerate(CORRUPTIONS)}
    return {name: float(np.mean(errors)) for name, errors in found.items() if errors}
