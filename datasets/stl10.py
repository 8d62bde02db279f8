"""STL-10's binary files: each colour plane is stored column by column, and the labels count from 1."""

from pathlib import Path

import numpy as np

from ..runtime.errors import reading
from .dataset import Dataset, Split, check_size, from_splits

_SIDE = 96
_KIND = "an STL-10 file"


def is_stl10(folder: Path) -> bool:
    return bool(_present(folder))


def read_stl10(folder: Path) -> Dataset:
    names = None
    if (file := folder / "class_names.txt").is_file():
        with reading(file, _KIND):
            names = file.read_text("utf-8-sig").split()
    return from_splits(folder, [_read_split(folder, split) for split in _present(folder)], names)


def _present(folder: Path) -> list[str]:
    return [split for split in ("train", "test") if any(folder.glob(f"{split}_[Xy].bin"))]


def _read_split(folder: Path, split: str) -> Split:
    images, labels = folder / f"{split}_X.bin", folder / f"{split}_y.bin"
    return Split.checked(
        labels, _read(images, 3, _SIDE, _SIDE).transpose(0, 3, 2, 1).copy(), _read(labels).astype(np.int64) - 1
    )


def _read(file: Path, *shape: int) -> np.ndarray:
    with reading(file, _KIND):
        check_size(file, file.stat().st_size)
        return np.fromfile(file, np.uint8).reshape(-1, *shape)
