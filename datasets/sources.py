"""Loading the data set that the user named after `--data`."""

import os
from dataclasses import replace
from pathlib import Path

from ..runtime.errors import InputError, reading
from ..runtime.progress import Progress, silent
from ..runtime.words import first_few
from .cifar import is_cifar10, is_cifar100, read_cifar10, read_cifar100
from .dataset import Dataset
from .download import SOURCES, fetch
from .folders import read_folders, subfolders
from .idx import is_idx, read_idx
from .npz import read_npz
from .stl10 import is_stl10, read_stl10
from .svhn import is_svhn, read_svhn
from .tables import TABLE_SUFFIXES, read_table

SAMPLE = "fashion-mnist-sample"
"""The name of the 7,000 images that ship in the package."""
NAMES = (*SOURCES, SAMPLE)

_READERS = {
    is_idx: read_idx,
    is_cifar10: read_cifar10,
    is_cifar100: read_cifar100,
    is_svhn: read_svhn,
    is_stl10: read_stl10,
}


def load_dataset(source: str | os.PathLike[str], *, progress: Progress = silent) -> Dataset:
    """Read a data set by path, recognising its format; or, if there is no such path, by name."""
    path = Path(source)
    if not path.exists():
        if source == SAMPLE:
            return replace(read_idx(Path(__file__).parent / "sample"), name=SAMPLE)
        if source not in SOURCES:
            raise InputError(f"{path}: no such file or folder (the data sets known by name: {', '.join(NAMES)})")
        path = fetch(str(source), progress)
    if not path.is_dir():
        if path.suffix.lower() in TABLE_SUFFIXES:
            return read_table(path)
        if path.suffix.lower() in (".xlsx", ".xls", ".xlsm", ".ods", ".numbers"):
            raise InputError(f"{path} is a workbook: save its sheet of files and labels as CSV UTF-8")
        if path.suffix.lower() != ".npz":
            raise InputError(f"{path} is not a CSV, TSV or .npz file: for other formats, give the unpacked folder")
        return read_npz(path)
    with reading(path, "a data set"):
        for recognises, read in _READERS.items():
            if recognises(path):
                return _without(subfolders(path), read(path), path)
        # Archives and download tools put the files one folder down.
        packed = [child for child in subfolders(path) if any(recognises(child) for recognises in _READERS)]
        if len(packed) > 1:
            raise InputError(f"{path} holds several data sets; name one: {', '.join(map(str, packed))}")
        if not packed:
            return read_folders(path)
        dataset = replace(load_dataset(packed[0]), name=path.resolve().name)
        return _without([child for child in subfolders(path) if child not in packed], dataset, packed[0])


def _without(folders: list[Path], dataset: Dataset, read: Path) -> Dataset:
    note = f"only the data files in {read} are read, and not: {first_few(folders)}"
    return replace(dataset, notes=(*dataset.notes, note)) if folders else dataset
