"""The idx files of MNIST and Fashion-MNIST, gzipped or not."""

import gzip
import math
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError, reading
from .dataset import Dataset, Split, check_size, from_splits

_FASHION_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
# idx files name no classes and the two sets share their file names. Their first labels tell them apart.
_FASHION_OPENINGS = ([9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9], [9, 2, 1, 1, 6, 1, 4, 6, 5, 7, 4, 5])


def is_idx(folder: Path) -> bool:
    return any(folder.glob("t*-*idx[13]-ubyte*"))


def read_idx(folder: Path) -> Dataset:
    splits = []
    for prefix in ("train", "t10k"):
        if any(folder.glob(f"{prefix}-*idx[13]-ubyte*")):
            images = read_array(_find(folder, f"{prefix}-images", 3), 3)
            labels_file = _find(folder, f"{prefix}-labels", 1)
            splits.append(Split.checked(labels_file, images[..., None], read_array(labels_file, 1)))
    if not splits:
        raise InputError(f"{folder} has idx files, but none whose name starts with train- or t10k-")
    fashion = splits[0].labels[:12].tolist() in _FASHION_OPENINGS
    return from_splits(folder, splits, _FASHION_CLASSES if fashion else None)


def read_array(file: Path, dimensions: int) -> NDArray[np.uint8]:
    with reading(file, "an idx file"), gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
        magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
        if magic != 0x800 + dimensions or 0 in shape[1:]:
            raise ValueError(f"its header does not describe a {dimensions}-dimensional array of bytes")
        size = math.prod(shape)
        check_size(file, size)
        content = stream.read(size + 1)  # The extra byte makes gzip reach its checksum.
        if len(content) != size:
            raise ValueError(f"it is {'shorter' if len(content) < size else 'longer'} than its header says")
        return np.frombuffer(content, np.uint8).reshape(shape)


def _find(folder: Path, stem: str, dimensions: int) -> Path:
    # Unpacking the originals on Windows gives the spelling with a dot.
    names = [f"{stem}{joint}idx{dimensions}-ubyte{suffix}" for suffix in (".gz", "") for joint in "-."]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"{folder / names[0]}: no such file")
