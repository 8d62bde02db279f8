"""SVHN's cropped digits: MATLAB files with the images on the last axis, in which the label 10 means 0."""

from pathlib import Path

from ..runtime.errors import reading
from .dataset import Dataset, Split, check_size, from_splits

_FILES = ("train_32x32.mat", "test_32x32.mat")


def is_svhn(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def read_svhn(folder: Path) -> Dataset:
    splits = [_read_split(folder / name) for name in _FILES if (folder / name).is_file()]
    return from_splits(folder, splits, list("0123456789"))


def _read_split(file: Path) -> Split:
    from scipy.io import loadmat, whosmat  # Slow to import, and not part of the base install.

    with reading(file, "an SVHN file"):
        shapes = {name: shape for name, shape, _ in whosmat(str(file))}
        if shapes.get("X", ())[:3] != (32, 32, 3) or "y" not in shapes:
            raise ValueError("it lacks the 32x32 colour images X or the labels y")
        check_size(file, 32 * 32 * 3 * shapes["X"][-1] + 8 * shapes["y"][0] * shapes["y"][1])
        arrays = loadmat(str(file), variable_names=["X", "y"])
        pixels, labels = arrays["X"].reshape(32, 32, 3, -1).transpose(3, 0, 1, 2), arrays["y"].ravel()
        if pixels.dtype != "uint8" or labels.min() < 1 or labels.max() > 10:
            raise ValueError("its pixels are not bytes, or its labels are not from 1 to 10")
        return Split.checked(file, pixels.copy(), labels % 10)
