"""The paired verdict: how much worse is a candidate than its reference, on the same images?"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .schema import Record
from .words import first_few, points

__all__ = [
    "ALPHA", "Check", "Drop", "Effort", "Norm", "PixelGrid", "Terms", "Verdict", "decide", "is_right", "overall",
    "paired_drop",
]  # fmt: skip

Verdict = Literal["pass", "fail", "inconclusive"]
Check = Literal["clean", "adversarial", "corruption"]
Effort = Literal["quick", "standard", "full"]
Norm = Literal["linf", "l2"]
PixelGrid = Literal["float", "uint8"]

ALPHA = 0.05
"""The highest chance that a candidate whose true drop is at the limit gets a PASS."""

_DRAWS = 100_000
_CLASSES_NAMED = 10
_NO_ATTACK = {
    None: "",
    "fragile": ", since the reference has no adversarial robustness to lose",
    "identical": ", since the file is the reference, byte for byte",
}


class Terms(Record):
    """What a verdict is a verdict about."""

    eps: float | None
    """None when the checks include no attack."""
    norm: Norm
    pixels: PixelGrid
    """With uint8, examples had to survive being saved as 8-bit images."""
    effort: Effort
    checks: tuple[Check, ...]
    max_drop: float
    """A fraction, like every accuracy and drop in a record."""
    unattacked: Literal["fragile", "identical"] | None = None
    """Why the adversarial check was asked for, and did not apply."""
    model_labelled: bool = False
    """Whether the images had no labels, so that the reference's answers to them stood in for those."""

    @property
    def measure(self) -> str:
        return "agreement" if self.model_labelled else "accuracy"

    @property
    def format_version(self) -> Literal[1, 2]:
        """That of the files of an audit on these terms. A reader of version 1 would take agreement for accuracy."""
        return 2 if self.model_labelled else 1

    @property
    def in_words(self) -> str:
        return f"{self.effort} effort" if self.eps is None else f"{self._budget}, {self.effort} effort"

    def coverage(self, missing_classes: Sequence[str] = ()) -> str:
        """What a verdict on these terms covers, and what it does not."""
        budget = "" if self.eps is None else f" at {self._budget}"
        kinds = {"clean": "clean images", "corruption": "corrupted images", "adversarial": f"attacks{budget}"}
        *most, last = (kind for check, kind in kinds.items() if check in self.checks)
        text = f"{', '.join(most)} and {last}" if most else last
        if others := [kind for check, kind in kinds.items() if check not in self.checks]:
            text += f", but not {' or '.join(others)}{_NO_ATTACK[self.unattacked]}"
        if self.model_labelled:
            text += "; the images are model-labelled, so it is about agreement with the reference, and not accuracy"
        if len(missing_classes) > _CLASSES_NAMED:
            text += f"; it leaves out {len(missing_classes):,} classes that the sample lacked"
        elif missing_classes:
            text += f"; it leaves out the classes that the sample lacked ({first_few(missing_classes, _CLASSES_NAMED)})"
        return text

    @property
    def _budget(self) -> str:
        eps = self.eps or 0
        size = f"L2 eps {eps:.3g}" if self.norm == "l2" else f"L-infinity eps {255 * eps:.3g}/255 ({eps:.3g})"
        return size + " on 8-bit pixels" * (self.pixels == "uint8")


class Drop(Record):
    """Reference accuracy minus candidate accuracy, with a one-sided confidence bound each way."""

    mean: float
    lower: float
    upper: float

    @property
    def in_points(self) -> str:
        return f"{points(self.mean)} ({points(self.lower)} to {points(self.upper)})"


def is_right(logits: NDArray[np.float32], labels: ArrayLike) -> NDArray[np.float64]:
    """By the argmax that `predict` uses. Logits that are not finite, which it refuses, count as wrong."""
    return ((logits.argmax(axis=1) == np.asarray(labels)) & np.isfinite(logits).all(axis=1)).astype(np.float64)


def paired_drop(reference: ArrayLike, candidate: ArrayLike, *, alpha: float = ALPHA) -> Drop:
    """The drop between two models' scores in [0, 1], one score for each image."""
    drops = np.asarray(reference, np.float64) - np.asarray(candidate, np.float64)
    return Drop(mean=float(drops.mean()), lower=-_upper_bound(-drops, alpha), upper=_upper_bound(drops, alpha))


def decide(drops: Iterable[Drop], max_drop: float) -> Verdict:
    """A PASS needs every check, so the checks do not have to share `alpha`."""
    drops = list(drops)
    if any(drop.lower > max_drop for drop in drops):
        return "fail"
    return "pass" if drops and all(drop.upper <= max_drop for drop in drops) else "inconclusive"


def overall(verdicts: Iterable[Verdict]) -> Verdict | None:
    """The worst of several verdicts."""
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
