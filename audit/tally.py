"""One model's named per-image values, gathered a chunk at a time."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = dict[str, NDArray[Any]]
"""Each array has a row for each image. A check's name holds the scores that the verdict rests on."""

AFTER = "after/"
"""Before an attack's name: the score once it and all earlier attacks have run."""
ALONE = "alone/"
"""Before an attack's name: the score under that attack by itself."""
SIGN = "sign/"
"""Before a sign of attack failure: how much of it each image shows."""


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

    def mean(self, name: str) -> float | None:
        return float(self[name].mean()) if name in self else None

    def under(self, prefix: str) -> Values:
        return {name.removeprefix(prefix): self[name] for name in self._parts if name.startswith(prefix)}
