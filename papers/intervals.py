"""Two-sided 95% intervals that allow for the choice of images and, where there are several runs, of seeds."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from edgeproof.runtime.verdict import paired_drop
from edgeproof.runtime.words import points


@dataclass(frozen=True)
class Estimate:
    mean: float
    reach: float
    """Half of the interval's width."""

    def __str__(self) -> str:
        return f"{points(self.mean)} ±{points(self.reach)}"

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.reach


def estimate(scores: ArrayLike) -> Estimate:
    """`scores` has a row for each seed and a column for each image. They may be differences within a run."""
    scores = np.asarray(scores, np.float64)
    runs = scores.mean(axis=1)
    by_seed = stats.t.ppf(0.975, len(runs) - 1) * stats.sem(runs) if len(runs) > 1 else 0
    return Estimate(runs.mean(), math.hypot(_by_image(scores.mean(axis=0)), by_seed))


def difference(these: ArrayLike, those: ArrayLike) -> Estimate:
    """Between two models that were trained apart and scored on the same images. Welch's interval covers the seeds."""
    these, those = np.asarray(these, np.float64), np.asarray(those, np.float64)
    variances = np.array([stats.sem(scores.mean(axis=1)) ** 2 for scores in (these, those)])
    by_seed = 0
    if variances.any():
        freedom = variances.sum() ** 2 / (variances**2 / [len(these) - 1, len(those) - 1]).sum()
        by_seed = stats.t.ppf(0.975, freedom) * math.sqrt(variances.sum())
    gaps = these.mean(axis=0) - those.mean(axis=0)
    return Estimate(gaps.mean(), math.hypot(_by_image(gaps), by_seed))


def _by_image(values: np.ndarray) -> float:
    bounds = paired_drop(values, 0, alpha=0.025)
    return max(bounds.upper - bounds.mean, bounds.mean - bounds.lower)
