"""A NumPy archive with `images`, `labels` and, optionally, `classes`."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..runtime.errors import InputError, reading
from ..runtime.images import as_pixels
from ..runtime.words import first_few
from .dataset import Dataset, Split, check_size, from_splits


def read_npz(file: Path) -> Dataset:
    with reading(file, "an .npz archive of plain arrays"):
        with zipfile.ZipFile(file) as archive:
            check_size(file, sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as arrays:
            if not {"images", "labels"} <= set(arrays):
                raise InputError(f"{file} needs the arrays images and labels; it has: {', '.join(arrays)}")
            images, labels = arrays["images"], arrays["labels"]
            names = list(arrays["classes"].astype(str)) if "classes" in arrays else None
            others = sorted(set(arrays) - {"images", "labels", "classes"})
    try:
        pixels = as_pixels(images[..., None] if images.ndim == 3 else images)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    column = labels.ndim == 2 and labels.shape[1] == 1  # As Keras and MATLAB keep them.
    dataset = from_splits(file, [Split.checked(file, pixels, labels[:, 0] if column else labels)], names)
    note = f"only images, labels and classes are read from {file}, and not: {first_few(others)}"
    return replace(dataset, notes=(note,) if others else ())
