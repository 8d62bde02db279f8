"""The paired verdict: how much worse is a candidate than its reference, on the same images?"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .schema import Record
from .words import points

__all__ = ["ALPHA", "Drop", "Verdict", "decide", "leads_of", "overall", "paired_drop", "scores_of", "unsaturated"]

Verdict = Literal["pass", "fail", "inconclusive"]

ALPHA = 0.05
"""The highest chance that a candidate whose true drop is at the limit gets a PASS."""

_DRAWS = 100_000


class Drop(Record):
    """Reference accuracy minus candidate accuracy, with a one-sided confidence bound each way."""

    mean: float
    lower: float
    upper: float

    @property
    def in_points(self) -> str:
        return f"{points(self.mean)} ({points(self.lower)} to {points(self.upper)})"


def scores_of(logits: NDArray[np.float32], labels: NDArray[Any]) -> NDArray[np.float64]:
    """Score each image by the argmax that `predict` uses. Logits that are not finite, which it refuses, score 0.

    If `labels` has a row of booleans for each image, the score is the F1 of the labels whose logits are above zero.
    """
    finite = np.isfinite(logits).all(axis=1)
    if labels.ndim == 1:
        return ((logits.argmax(axis=1) == labels) & finite).astype(np.float64)
    on = logits > 0
    return finite * (1 - (on != labels).sum(axis=1) / (on.sum(axis=1) + labels.sum(axis=1)).clip(1))


def leads_of(outputs: NDArray[np.float32], labels: NDArray[Any]) -> NDArray[np.float64]:
    """Measure how far the true class leads, or the nearest label is from flipping. A lost tie is negative too."""
    with np.errstate(invalid="ignore"):
        if labels.ndim == 1:
            others, own = unsaturated(outputs).copy(), (np.arange(len(labels)), labels)
            true, others[own] = others[own], -np.inf
            leads = true - others.max(axis=1)
        else:
            leads = np.where(labels, outputs, -outputs).min(axis=1)
    leads = np.nan_to_num(leads, nan=-np.inf).astype(np.float64)
    return np.where(scores_of(outputs, labels) == 1, leads, np.minimum(leads, -1e-30))


def unsaturated(outputs: NDArray[np.float32]) -> NDArray[np.float32]:
    """Take the logarithm of outputs that are probabilities, which are all but flat near 1."""
    probabilities = (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=0.02)
    return np.log(outputs.clip(1e-44)) if probabilities else outputs


def paired_drop(reference: ArrayLike, candidate: ArrayLike, *, alpha: float = ALPHA) -> Drop:
    """Bound the drop between two models' scores in [0, 1], one score for each image."""
    drops = np.asarray(reference, np.float64) - np.asarray(candidate, np.float64)
    return Drop(mean=float(drops.mean()), lower=-_upper_bound(-drops, alpha), upper=_upper_bound(drops, alpha))


def decide(drops: Iterable[Drop], max_drop: float) -> Verdict:
    """Give the verdict on these drops. A PASS needs every check, so the checks do not have to share `alpha`."""
    drops = list(drops)
    if any(drop.lower > max_drop for drop in drops):
        return "fail"
    return "pass" if drops and all(drop.upper <= max_drop for drop in drops) else "inconclusive"


def overall(verdicts: Iterable[Verdict]) -> Verdict | None:
    """Pick the worst of several verdicts."""
    return max(verdicts, key=("pass", "inconclusive", "fail").index, default=None)


def _upper_bound(drops: NDArray[np.float64], alpha: float) -> float:
    """Learned-Miller and Thomas's bound (arXiv:1905.06208) on the mean of values no larger than 1.

    Add one image with the worst possible drop, weight the images by a flat Dirichlet draw, and take the
    upper quantile of the weighted mean. The added image keeps the bound valid when no image differs, where
    a t-interval or a bootstrap collapses to zero. For drops of 0 and 1 this is Clopper and Pearson's bound.
    """
    values, counts = np.unique(np.append(drops.round(9), 1.0), return_counts=True)
    return _quantile(tuple(values.tolist()), tuple(counts.tolist()), alpha)


@lru_cache(maxsize=4096)
def _quantile(values: tuple[float, ...], counts: tuple[int, ...], alpha: float) -> float:
    means = np.random.default_rng(0).dirichlet(counts, _DRAWS) @ np.array(values)
    # Three standard errors further out, so that simulating the quantile errs on the wide side.
    level = 1 - alpha + 3 * math.sqrt(alpha * (1 - alpha) / _DRAWS)
    return min(1.0, float(np.quantile(means, min(1, level))))
