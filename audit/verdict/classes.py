"""What an average over images would hide: a class that collapses, or one that the sample lacks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from ...runtime.terms import ON_LABELS, CheckName, Terms
from ...runtime.verdict import ALPHA
from ...runtime.words import first_few
from ..checks import Results, check_named
from ..checks.check import GROSS, Collapse, class_collapse, drop_between

_NOTABLE, _THINNED = 0.01, 0.25
"""Copies that are over the first share of the images must not cut their class's share to under the second of it."""


@dataclass(frozen=True)
class ClassList:
    names: Sequence[str]
    """The model's."""
    in_data: NDArray[np.int64]
    """The labels that the data has."""
    most_images: int
    """The largest that the sample may become."""
    may_be_missing: bool = False
    copies: Counter[int] = field(default_factory=Counter)
    """By label, how many images have been left out of the sample as copies."""

    def missing(self, labels: NDArray[np.int64]) -> tuple[str, ...]:
        return tuple(self.names[label] for label in sorted(set(range(len(self.names))) - set(labels.tolist())))

    def gap(self, labels: NDArray[np.int64], images: int) -> str | None:
        """Word a doubt, if more classes are missing than a fair sample of that many images would leave out."""
        missing, count = self.missing(labels), len(self.names)
        chance = (1 - 1 / count) ** images
        if self.may_be_missing or chance > ALPHA or stats.binom.sf(len(missing) - 1, count, chance) > ALPHA:
            return None
        return (
            f"the sample has no image of {len(missing):,} of the model's classes ({first_few(missing, 10)}): "
            f"add some, or accept that with --allow-missing-classes"
        )

    @property
    def gap_in_data(self) -> str | None:
        return self.gap(self.in_data, self.most_images)

    def doubts(self, labels: NDArray[np.int64]) -> Iterator[str]:
        """Name the ways in which no sample of this data can stand for all of the classes."""
        if self.gap_in_data:
            yield self.gap_in_data
        kept, drawn = Counter(labels.tolist()), len(labels) + self.copies.total()
        thinned = [
            self.names[label]
            for label, copies in self.copies.items()
            if copies > _NOTABLE * drawn and kept[label] / len(labels) < _THINNED * (kept[label] + copies) / drawn
        ]
        if thinned:
            yield (
                f"most images of the class {first_few(thinned)} are near copies of each other and count once, so the "
                f"sample no longer stands for the data: give it more varied images"
            )


def class_checks(checks: Iterable[CheckName]) -> list[CheckName]:
    return [check for check in checks if check_named(check).by_class and not check.endswith(ON_LABELS)]


def class_collapses(
    reference: Results, candidate: Results, classes: Sequence[str], terms: Terms, alpha: float
) -> Iterator[Collapse]:
    """Find the gross losses of single classes, the largest first. The classes and the checks share `alpha`."""
    labels, checks = reference.labels, class_checks(terms.checks)
    counts, limit = np.bincount(labels), terms.max_drop
    alpha /= max(1, len(checks)) * np.count_nonzero(counts)
    for check in checks:
        theirs, ours = (np.bincount(labels, each[check].scores) / counts.clip(1) for each in (reference, candidate))
        for label in (ours - theirs).argsort()[: np.count_nonzero(theirs - ours > limit + GROSS)].tolist():
            drop = drop_between(reference[check], candidate[check], alpha, part := labels == label)
            fall = f"the {terms.score_name(check)} of the class {classes[label]} fell from {theirs[label]:.1%}"
            yield from class_collapse(check, f"{fall} to {ours[label]:.1%}", drop, len(labels[part]), limit, alpha)


def wiped_out(reference: Results, candidate: Results, terms: Terms) -> bool:
    """Tell whether some class lost all of the two or more images that it had, which is worth a larger sample."""
    checks, sums = class_checks(terms.checks), partial(np.bincount, reference.labels)
    return any(((sums(reference[c].scores) >= 2) & (sums(candidate[c].scores) == 0)).any() for c in checks)
