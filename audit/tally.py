"""One model's named per-image values, gathered a chunk at a time."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.verdict import Check, Drop, paired_drop

Values = dict[str, NDArray[Any]]
"""Each array has a row for each image. A check's name holds the scores that the verdict rests on."""

AFTER = "after/"
"""Before an attack's name: the score once it and all earlier attacks have run."""
ALONE = "alone/"
"""Before an attack's name: the score under that attack by itself."""
SIGN = "sign/"
"""Before a sign of attack failure: how much of it each image shows."""
WITHIN_REACH = "within reach"
"""Images that the engine got right, and that count as lost since the attack on its rounding was closing in."""


class Tally:
    def __init__(self) -> None:
        self._parts: dict[str, list[NDArray[Any]]] = defaultdict(list)

    def add(self, values: Values) -> None:
        for name, rows in values.items():
            if name != "examples":  # They stay on disk, so that memory does not grow with the sample.
                self._parts[name].append(rows)

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.concatenate(self._parts[name])

    def at_best(self, check: Check) -> NDArray[np.float64]:
        """The scores with only the engine's own errors counted."""
        return self[check] + self[WITHIN_REACH] if check == "adversarial" and WITHIN_REACH in self else self[check]

    def mean(self, name: str) -> float | None:
        return float(self[name].mean()) if name in self else None

    def under(self, prefix: str) -> Values:
        return {name.removeprefix(prefix): self[name] for name in self._parts if name.startswith(prefix)}


def drop_between(
    reference: Tally, candidate: Tally, check: Check, alpha: float, rows: NDArray[np.bool_] | slice = slice(None)
) -> Drop:
    """An image that only counts as lost widens the bounds: it can neither bring about a FAIL nor help to a PASS."""
    theirs, ours = reference[check][rows], candidate[check][rows]
    return Drop(
        mean=float((theirs - ours).mean()),
        lower=paired_drop(theirs, candidate.at_best(check)[rows], alpha=alpha).lower,
        upper=paired_drop(reference.at_best(check)[rows], ours, alpha=alpha).upper,
    )
