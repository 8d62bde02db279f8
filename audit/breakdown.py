"""Results by class, and where a candidate lost most. An average can hide one class's collapse."""

from collections.abc import Sequence

import numpy as np

from ..runtime.verdict import ALPHA, Check
from .classes import CLASS_CHECKS
from .result import ClassAccuracy, CorruptionErrors, WorstClass, WorstCorruption
from .tally import Tally, drop_between


def by_class(tally: Tally, classes: Sequence[str]) -> tuple[ClassAccuracy, ...]:
    labels = tally["label"]
    counts = np.bincount(labels)
    totals = {check: np.bincount(labels, tally[check]) for check in CLASS_CHECKS if check in tally}
    return tuple(
        ClassAccuracy(
            name=classes[label],
            images=counts[label],
            clean=totals["clean"][label] / counts[label],
            robust=totals["adversarial"][label] / counts[label] if "adversarial" in totals else None,
        )
        for label in map(int, np.flatnonzero(counts))
    )


def worst_class(reference: Tally, candidate: Tally, classes: Sequence[str]) -> WorstClass | None:
    """The largest drop for its number of images, if any. Its bounds allow for its being picked from many."""
    labels = reference["label"]
    checks: list[Check] = [check for check in CLASS_CHECKS if check in reference]
    counts = np.bincount(labels)
    losses = np.array([np.bincount(labels, reference[c] - candidate[c]) / np.sqrt(counts.clip(1)) for c in checks])
    row, label = divmod(int(losses.argmax()), len(counts))
    if losses[row, label] <= 0:
        return None
    check, alpha = checks[row], ALPHA / (len(checks) * np.count_nonzero(counts))
    theirs, ours = (tally[check][labels == label] for tally in (reference, candidate))
    return WorstClass(
        name=classes[label],
        check=check,
        images=len(ours),
        reference=theirs.mean(),
        candidate=ours.mean(),
        drop=drop_between(reference, candidate, check, alpha, labels == label),
    )


def worst_corruption(reference: CorruptionErrors | None, candidate: CorruptionErrors | None) -> WorstCorruption | None:
    if reference is None or candidate is None:
        return None
    theirs, ours = reference.by_corruption, candidate.by_corruption
    name = max(ours, key=lambda name: ours[name] - theirs[name])
    if ours[name] <= theirs[name]:
        return None
    return WorstCorruption(name=name, reference=1 - theirs[name], candidate=1 - ours[name])
