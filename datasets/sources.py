"""From what the user typed after `--data` to a data set."""

import os
from dataclasses import replace
from pathlib import Path

from ..runtime.errors import InputError, reading
from .cifar import is_cifar, read_cifar
from .dataset import Dataset
from .folders import read_folders, subfolders
from .idx import is_idx, read_idx
from .npz import read_npz

SAMPLE = "fashion-mnist-sample"
"""The name of the 7,000 images that ship in the package."""


def load_dataset(source: str | os.PathLike[str]) -> Dataset:
    """Read a data set by name or path, recognising its format."""
    path = Path(source)
    if source == SAMPLE and not path.exists():
        return replace(read_idx(Path(__file__).parent / "sample"), name=SAMPLE)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder (the only data set known by name is {SAMPLE})")
    if not path.is_dir():
        if path.suffix.lower() != ".npz":
            raise InputError(f"{path} is not an .npz file: for other formats, give the unpacked folder")
        return read_npz(path)
    with reading(path, "a data set"):
        if is_idx(path):
            return read_idx(path)
        if is_cifar(path):
            return read_cifar(path)
        # Archives and download tools put the files one folder down.
        packed = [child for child in subfolders(path) if is_idx(child) or is_cifar(child)]
        if len(packed) > 1:
            raise InputError(f"{path} holds several data sets; name one: {', '.join(map(str, packed))}")
        return replace(load_dataset(packed[0]), name=path.resolve().name) if packed else read_folders(path)
