"""One folder of image files for each class, optionally under `train/` and `test/` or `val/`."""

import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..runtime.errors import InputError
from ..runtime.images import find_images, is_image_file, is_stray
from .dataset import Dataset, Split, from_splits

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")


def subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_stray(entry))


def read_folders(folder: Path) -> Dataset:
    listings = [_list_classes(root) for root in _split_roots(folder)]
    names = {name for listing in listings for name in listing}
    # Folders called 0 to 11 keep their numbers, where plain sorting would put 10 before 2.
    classes = sorted(names, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    splits = []
    for listing in listings:
        groups = [listing.get(name, []) for name in classes]
        files = np.array([file for group in groups for file in group], object)
        splits.append(Split(files, np.repeat(np.arange(len(classes)), [len(group) for group in groups])))
    return replace(from_splits(folder, splits, classes), numbered=False)


def _split_roots(folder: Path) -> list[Path]:
    children = {child.name.lower(): child for child in subfolders(folder)}
    roots = []
    for names in (_TRAIN_NAMES, _TEST_NAMES):
        roots += [children[name] for name in names if name in children and _is_split(children[name])][:1]
    return roots or [folder]


def _is_split(folder: Path) -> bool:
    """A split holds class folders. With images of its own it is a class, or an unlabelled test set."""
    return bool(subfolders(folder)) and not any(map(is_image_file, folder.iterdir()))


def _list_classes(root: Path) -> dict[str, list[Path]]:
    listing: dict[str, list[Path]] = {}
    for child in subfolders(root):
        if files := find_images(child):
            # macOS stores accents decomposed, and the same class must match across systems.
            listing.setdefault(unicodedata.normalize("NFC", child.name), []).extend(files)
    if not listing:
        raise InputError(
            f"{root} holds no labelled images: expected a folder of images for each class, "
            f"or the files of MNIST, CIFAR, SVHN or STL-10"
        )
    return listing
