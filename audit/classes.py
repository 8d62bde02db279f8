"""What an average over images would hide: a class that collapses, or one that the sample lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from ..runtime.verdict import ALPHA, Check, Terms
from ..runtime.words import first_few
from .tally import Tally, drop_between

CLASS_CHECKS: tuple[Check, ...] = ("clean", "adversarial")

_GROSS = 0.2
"""One class may lose this much more than the limit."""
_ALARMING = 0.5


@dataclass(frozen=True)
class ClassLoss:
    reason: str
    proven: bool


@dataclass(frozen=True)
class ClassList:
    names: Sequence[str]
    """The model's."""
    in_data: NDArray[np.int64]
    """The labels that the data has."""
    may_be_missing: bool = False

    def missing(self, labels: NDArray[np.int64]) -> tuple[str, ...]:
        return tuple(self.names[label] for label in sorted(set(range(len(self.names))) - set(labels.tolist())))

    def gap(self, labels: NDArray[np.int64], images: int) -> str | None:
        """A doubt, if more classes are missing than a fair sample of that many images would leave out by chance."""
        missing, count = self.missing(labels), len(self.names)
        chance = (1 - 1 / count) ** images
        if self.may_be_missing or chance > ALPHA or stats.binom.sf(len(missing) - 1, count, chance) > ALPHA:
            return None
        return (
            f"the sample has no image of {len(missing):,} of the model's classes ({first_few(missing, 10)}): "
            f"add some, or accept that with --allow-missing-classes"
        )

    def losses(self, reference: Tally, candidate: Tally, terms: Terms, alpha: float) -> Iterator[ClassLoss]:
        """Gross ones, the largest first. The classes and the checks share `alpha`."""
        labels = reference["label"]
        checks: list[Check] = [check for check in CLASS_CHECKS if check in terms.checks]
        counts, limit = np.bincount(labels), terms.max_drop + _GROSS
        alpha /= max(1, len(checks)) * np.count_nonzero(counts)
        for check in checks:
            theirs, ours = (np.bincount(labels, tally[check]) / counts.clip(1) for tally in (reference, candidate))
            for label in (ours - theirs).argsort()[: np.count_nonzero(theirs - ours > limit)].tolist():
                drop, count = drop_between(reference, candidate, check, alpha, labels == label), counts[label]
                fall = (
                    f"the {check} accuracy of the class {self.names[label]} fell from {theirs[label]:.1%} to "
                    f"{ours[label]:.1%} on {count:,} images"
                )
                if drop.lower > limit:
                    yield ClassLoss(fall, True)
                elif drop.mean >= _ALARMING and stats.binom.sf(drop.mean * count - 0.5, count, terms.max_drop) < alpha:
                    yield ClassLoss(f"{fall}, and it would take more of them to settle that", False)
