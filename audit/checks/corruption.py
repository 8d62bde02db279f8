"""The corruption check: each image is scored on the same corrupted copies by every model."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...perturb.corruptions import CORRUPTIONS, GROUPS, SEVERITIES, corrupt
from ...runtime.images import Pixels, fit_all, to_batch
from ...runtime.terms import CheckName, Terms
from ...runtime.threads import in_threads
from ...runtime.verdict import paired_drop
from ...runtime.words import first_few
from ..models.model import SCORING_PATHS
from ..options import Options
from ..result import CorruptionErrors, WorstCorruption
from .check import Check, Collapse, Job, Pace, Rows, drop_between

_LIGHT_IMAGE = 2**14
"""Fewer values than this are corrupted faster on one thread."""
_SCREENED_COPIES = 2
_GROSS = 0.08
"""One corruption has collapsed if it is measured to lose this much more than the limit."""

Cells = NDArray[np.float32]


class CorruptionRows(Rows):
    cells: Cells
    """Scores by image, corruption and severity. NaN where that copy was not drawn."""

    @classmethod
    def of(cls, cells: Cells) -> "CorruptionRows":
        """Score each image by the mean over its copies, so that an interval is over images and not over copies."""
        return cls(scores=np.nanmean(cells.astype(np.float64), axis=(1, 2)), cells=cells)

    def under(self, kind: int) -> NDArray[np.float64]:
        """Give the scores under one corruption, of the images that drew it."""
        cells = self.cells[:, kind].astype(np.float64)
        return np.nanmean(cells[~np.isnan(cells).all(axis=1)], axis=1)


class Corruption(Check):
    rows, by_class = CorruptionRows, False

    def measure(self, job: Job) -> list[CorruptionRows]:
        job.announce(job.models[0], "corruptions")
        drawn, count = _drawn(job), len(job.chunk)
        cells = np.full((len(job.models), count, len(CORRUPTIONS), SEVERITIES), np.nan, np.float32)
        rounds = max(1, SCORING_PATHS // len(drawn))  # Each copy gets a path of its own, so several need no more.
        for (kinds, levels), pixels in zip(drawn, self.images(job), strict=True):
            images = torch.from_numpy(to_batch(pixels))
            for scores, model in zip(cells, job.models, strict=True):
                scores[range(count), kinds, levels] = model.score(images, job.chunk.labels, rounds=rounds)
        return list(map(CorruptionRows.of, cells))

    def images(self, job: Job) -> Iterator[Pixels]:
        copies = (_copies(job, list(zip(range(len(job.chunk)), *each, strict=True))) for each in _drawn(job))
        if job.options.screening and self not in job.made:
            job.made[self] = list(copies)
        yield from job.made.get(self, copies)

    def seconds_an_image(self, job: Job, paces: Sequence[Pace]) -> float:
        start = time.perf_counter()
        _copies(job, [(0, kind, kind % SEVERITIES) for kind in range(len(CORRUPTIONS))])
        a_copy = (time.perf_counter() - start) / len(CORRUPTIONS) + super().seconds_an_image(job, paces)
        return len(_drawn(job)) * a_copy

    def credited(self, reference: CorruptionRows, candidate: CorruptionRows, alpha: float) -> Rows:
        if not (gained := _gained(reference, candidate, alpha)).any():
            return candidate
        return CorruptionRows.of(np.where(gained[:, None], reference.cells, candidate.cells))

    def collapses(
        self, name: CheckName, reference: Any, candidate: Any, classes: Sequence[str], terms: Terms, alpha: float
    ) -> Iterator[Collapse]:
        """Find a gross loss in one corruption, and a mean that is within the limit only thanks to gains in some."""
        pairs = {kind: (reference.under(index), candidate.under(index)) for index, kind in enumerate(CORRUPTIONS)}
        falls = {kind: (theirs - ours).mean() for kind, (theirs, ours) in pairs.items() if len(theirs)}
        measure = terms.score_name(name).partition(" ")[2]
        for kind in sorted(filter(lambda kind: falls[kind] - _GROSS > terms.max_drop, falls), key=lambda k: -falls[k]):
            (theirs, ours), drop = pairs[kind], paired_drop(*pairs[kind], alpha=alpha / len(falls))
            if drop.lower > 0:
                fall = f"under {kind}, its {measure} fell from {theirs.mean():.1%} to {ours.mean():.1%}"
                yield Collapse(name, f"{fall} on {len(theirs):,} images", min(drop.lower, drop.mean - _GROSS))
        gains = np.compress(_gained(reference, candidate, alpha), CORRUPTIONS).tolist()
        drop = drop_between(reference, self.credited(reference, candidate, alpha), alpha)
        if gains and drop.upper > terms.max_drop:
            loss = f"its {terms.score_name(name)} drops by {drop.in_points} points"
            yield Collapse(name, f"without its gains under {first_few(gains)}, {loss}", drop.lower, gross=False)

    def figures(self, rows: CorruptionRows, reference: CorruptionRows) -> dict[str, Any]:
        errors, baseline = _by_corruption(rows.cells), _by_corruption(reference.cells)
        complete, worst = len(errors) == len(CORRUPTIONS), max(errors, key=lambda name: errors[name] - baseline[name])
        groups = {group: [errors[name] for name in names if name in errors] for group, names in GROUPS.items()}
        relative = complete and all(baseline.values())
        summary = CorruptionErrors(
            by_severity={name: _by_severity(rows.cells[:, CORRUPTIONS.index(name)]) for name in errors},
            by_corruption=errors,
            by_group={group: float(np.mean(found)) for group, found in groups.items() if found},
            mce=float(np.mean(list(errors.values()))) if complete else None,
            relative_mce=float(np.mean([errors[name] / baseline[name] for name in errors])) if relative else None,
        )
        loss = WorstCorruption(name=worst, reference=1 - baseline[worst], candidate=1 - errors[worst])
        return {"corruption_errors": summary, "worst_corruption": loss if loss.candidate < loss.reference else None}


CHECK = Corruption()


def _gained(reference: CorruptionRows, candidate: CorruptionRows, alpha: float) -> NDArray[np.bool_]:
    """Tell in which corruptions the candidate gains beyond chance. Chance gains must stay, to offset chance losses."""
    errors = NormalDist().inv_cdf(1 - alpha / len(CORRUPTIONS))
    gains = (candidate.under(kind) - reference.under(kind) for kind in range(len(CORRUPTIONS)))
    return np.array([gain.sum() > errors * np.linalg.norm(gain) for gain in gains])


def _drawn(job: Job) -> NDArray[np.int64]:
    """Lay out each image's copies as `[copy, corruption or severity less one, image]`."""
    rngs = (np.random.default_rng([job.options.seed, index]) for index in job.chunk.indices)
    return np.array([_draw(job.options, rng) for rng in rngs]).transpose(1, 2, 0)


def _draw(options: Options, rng: np.random.Generator) -> Sequence[tuple[int, int]]:
    if options.terms.effort == "quick" and not options.screening:
        return [(CORRUPTIONS.index("gaussian_noise"), SEVERITIES - 1)]
    if options.terms.effort == "full" and not options.screening:
        return [(kind, level) for kind in range(len(CORRUPTIONS)) for level in range(SEVERITIES)]
    # One of each severity, so that no image draws only mild or only harsh copies.
    pairs = [(kind, level) for level, kind in enumerate(rng.permutation(len(CORRUPTIONS))[:SEVERITIES].tolist())]
    return rng.permutation(pairs)[:_SCREENED_COPIES].tolist() if options.screening else pairs


def _copies(job: Job, wanted: Sequence[tuple[int, int, int]]) -> Pixels:
    return np.stack(list(in_threads(partial(_copy, job), wanted, light=job.chunk.pixels[0].size < _LIGHT_IMAGE)))


def _copy(job: Job, wanted: tuple[int, int, int]) -> Pixels:
    (row, kind, level), chunk = wanted, job.chunk
    index, name = int(chunk.indices[row]), CORRUPTIONS[kind]
    if job.cifar10_c:
        return fit_all(job.cifar10_c.image(index, name, level + 1)[None], chunk.shape)[0]
    rng = np.random.default_rng([job.options.seed, index, kind, level + 1])
    return corrupt(chunk.pixels[row], name, level + 1, rng)


def _by_severity(scores: Cells) -> tuple[float | None, ...]:
    drawn = (column[~np.isnan(column)] for column in scores.T)
    return tuple(1 - float(column.mean(dtype=np.float64)) if len(column) else None for column in drawn)


def _by_corruption(cells: Cells) -> dict[str, float]:
    """Average the errors over severities, for the corruptions that were drawn."""
    found = {name: [e for e in _by_severity(cells[:, i]) if e is not None] for i, name in enumerate(CORRUPTIONS)}
    return {name: float(np.mean(errors)) for name, errors in found.items() if errors}
