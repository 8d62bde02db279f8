"""The published CIFAR-10-C files: for each corruption, the whole test set at severity 1, then 2, and so on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..runtime.errors import InputError, reading
from ..runtime.images import Pixels
from .dataset import Dataset

_SEVERITIES = 5


class CifarC:
    """Corrupted copies of a data set's test images, read from disk as they are asked for."""

    def __init__(self, folder: Path, names: Sequence[str], clean: Dataset) -> None:
        labels = (clean.train if clean.test is None else clean.test).labels
        if not np.array_equal(_open(folder / "labels.npy"), np.tile(labels, _SEVERITIES)):
            raise InputError(
                f"{folder} does not go with {clean.name}: its labels are not those of that whole test set, in order"
            )
        self.folder = folder
        self._count, self._arrays = len(labels), {name: _open(folder / f"{name}.npy") for name in names}
        expected = (_SEVERITIES * self._count, 32, 32, 3)
        for name, array in self._arrays.items():
            if (array.shape, array.dtype) != (expected, np.uint8):
                raise InputError(f"{folder / name}.npy must be uint8 {expected}, and is {array.dtype} {array.shape}")

    def image(self, index: int, name: str, severity: int) -> Pixels:
        return np.array(self._arrays[name][(severity - 1) * self._count + index])


def _open(file: Path) -> Pixels:
    with reading(file, "a NumPy array"):
        return np.lib.format.open_memmap(file, mode="r")
