"""One folder of image files for each class, optionally under `train/` and `test/` or `val/`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..runtime.errors import InputError
from ..runtime.images import is_stray
from ..runtime.listing import list_images, skipped_notes
from ..runtime.words import first_few
from .dataset import Dataset, Split, from_splits
from .layout import Folder, class_name, counted, find_splits


def subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_stray(entry))


def read_folders(folder: Path) -> Dataset:
    found = list_images(folder)
    root, skipped = Folder(folder, found.images), skipped_notes(found.skipped)
    parts, left_out = find_splits(root)
    listings = [part.children() for part in parts]
    if not listings[0]:
        expected = "expected a folder of images for each class, or the files of MNIST, CIFAR, SVHN or STL-10"
        raise InputError("; ".join([f"{folder} holds no labelled images: {expected}", *skipped]))
    names = {name for listing in listings for name in listing}
    # Folders called 0 to 11 keep their numbers, where plain sorting would put 10 before 2.
    classes = sorted(names, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    splits = []
    for listing in listings:
        groups = [listing[name].images if name in listing else [] for name in classes]
        files = np.array([file for group in groups for file in group], object)
        splits.append(Split(files, np.repeat(np.arange(len(classes)), [len(group) for group in groups])))
    notes = (*left_out, *_unused(parts if parts[0] is root else [root, *parts]), *skipped)
    return replace(from_splits(folder, splits, classes), numbered=False, notes=notes)


def _unused(folders: Sequence[Folder]) -> Iterator[str]:
    """Notes on images that have no class, and on classes that have no images."""
    if loose := [image for folder in folders for image in folder.loose]:
        yield f"{counted(loose)} outside any class folder {'are' if loose[1:] else 'is'} left out: {first_few(loose)}"
    empty = []
    for folder in folders:
        filled = folder.children()
        empty += [child for child in subfolders(folder.path) if class_name(child.name) not in filled]
    if empty:
        yield f"folders with no images are left out: {first_few(empty)}"
