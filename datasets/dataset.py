"""Labelled images, whatever format they came in."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError
from ..runtime.images import Pixels, fit_all, read_all, stored_shape
from ..runtime.schema import DataUse, InputShape
from ..runtime.threads import in_threads
from ..runtime.words import first_few
from .matching import AMBIGUOUS, is_number, is_unnamed, positions

Labels = NDArray[np.int64]

MAX_BYTES = 8 * 2**30
"""The most pixel data that is held in memory."""
MAX_CLASSES = 100_000
HELD_OUT = 0.2


def check_size(origin: object, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{origin} would take {size / 2**30:,.1f} GiB of memory: the limit is {MAX_BYTES >> 30}")


@dataclass(frozen=True)
class Split:
    items: NDArray[Any]
    """Pixels, or the paths of files that are decoded only when asked for."""
    labels: Labels

    @classmethod
    def checked(cls, origin: Path, pixels: Pixels, labels: NDArray[Any]) -> "Split":
        if labels.shape != (len(pixels),):
            raise InputError(f"{origin} has {len(pixels)} images, but labels of shape {labels.shape}")
        if not len(labels):
            raise InputError(f"{origin} holds no images")
        if labels.dtype.kind not in "biuf" or (labels != np.floor(labels.astype(np.float64))).any():
            raise InputError(f"{origin}: labels must be whole numbers")
        if labels.min() < 0 or labels.max() >= MAX_CLASSES:
            raise InputError(
                f"{origin}: labels must be from 0 to {MAX_CLASSES - 1}, not {labels.min()} to {labels.max()}"
            )
        return cls(pixels, labels.astype(np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: slice | NDArray[Any]) -> "Split":
        return Split(self.items[indices], self.labels[indices])

    def order(self, seed: int) -> NDArray[np.int64]:
        """Shuffle the positions. Each prefix is a fair sample even if the data is sorted by class."""
        return np.random.default_rng(seed).permutation(len(self))

    def divided(self, share: float, seed: int) -> tuple["Split", "Split"]:
        """Divide it into the rest, and that share of each class."""
        order = self.order(seed)
        by_class = order[np.argsort(self.labels[order], kind="stable")]
        held = np.zeros(len(order), bool)
        for group in np.split(by_class, np.cumsum(np.bincount(self.labels))[:-1]):
            held[group[: round(share * len(group))]] = True
        return self[~held], self[held]

    def pixels(self, shape: InputShape) -> Pixels:
        """Decode the images as a model of that input shape sees them."""
        check_size(f"{len(self):,} images of {shape.width}x{shape.height}", len(self) * int(np.prod(shape.hwc)))
        return read_all(self.items.tolist(), shape) if self.items.dtype == object else fit_all(self.items, shape)

    def native_shapes(self) -> set[tuple[int, int, int]]:
        """Find the (height, width, channels) of the images as stored, from a sample if they are files."""
        if self.items.dtype != object:
            return {self.items.shape[1:]}
        return set(in_threads(stored_shape, self.items[self.order(0)[:100]].tolist()))

    def digest(self) -> str:
        """Hash the labels and the images. A file stands for its pixels by its path, its size and its time."""
        if self.items.dtype == object:
            files = [(os.fspath(file), (found := file.stat()).st_size, found.st_mtime_ns) for file in self.items]
            return hashlib.sha256(ascii(files).encode() + self.labels.tobytes()).hexdigest()
        (digest := hashlib.sha256(self.labels.tobytes())).update(np.ascontiguousarray(self.items).data)
        return digest.hexdigest()

    def common_shape(self) -> tuple[int, int, int] | None:
        """Find the native shape, if there is only one."""
        return next(iter(shapes)) if len(shapes := self.native_shapes()) == 1 else None


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: tuple[str, ...]
    train: Split
    test: Split | None
    """None for data with no splits, all of which is then in `train`."""
    numbered: bool = True
    """Whether the source gives each class its number. Folders have only names."""
    split_seed: int | None = None
    notes: tuple[str, ...] = ()
    """What the source holds that was not read, for the user to be told."""
    labelling: Literal["given", "none", "model"] = "given"
    """With none, it has no classes, and every label is 0."""
    model_ids: tuple[str, ...] = ()
    """The second names of the model's classes, by which the data may call them."""

    def with_test_split(self, seed: int) -> "Dataset":
        """Hold out a fifth of each class, unless the data came with a test split."""
        if self.test is not None:
            return self
        train, test = self.train.divided(HELD_OUT, seed)
        if len(test) < (count := round(HELD_OUT * len(self.train))) / 2:  # The classes are too small for a share each.
            held = np.isin(np.arange(len(self.train)), self.train.order(seed)[:count])
            train, test = self.train[~held], self.train[held]
        return replace(self, train=train, test=test, split_seed=seed)

    def audit_split(self, classes: Sequence[str]) -> Split:
        """Give the test split, or all of data with no splits, labelled by position in a model's `classes`."""
        return self.relabelled(self.train if self.test is None else self.test, classes)

    def relabelled(self, split: Split, classes: Sequence[str]) -> Split:
        if self.labelling == "none":
            raise InputError(f"{self.name} has no labels")
        if self.numbered and (is_unnamed(self.classes) or is_unnamed(classes)):
            if (highest := split.labels.max(initial=0)) >= len(classes):
                raise InputError(f"{self.name} has the label {highest}, but the model has {len(classes)} classes")
            return split
        places = positions(self.classes, classes, self.model_ids)
        if strange := [(self.classes[label], places[label]) for label in np.unique(split.labels) if places[label] < 0]:
            # One word among numbers is what keeps the others from being read as numbers.
            raise InputError(self._mismatch(*min(strange, key=lambda pair: is_number(pair[0])), classes))
        return Split(split.items, np.array(places, np.int64)[split.labels])

    def _mismatch(self, name: str, place: int, classes: Sequence[str]) -> str:
        if place == AMBIGUOUS:
            return f"{self.name} has the class {name!r}, and the model has several of that name: give its number"
        hint = " (--classes names them)" if is_unnamed(classes) else ""
        known = f"{first_few(classes, 10)}{', which are numbered from 0' * is_number(name)}"
        lone = f"; give {name}/ itself if its images are unlabelled, or a table of their labels"
        return f"{self.name} has the class {name!r}, which is not one of the model's{hint}: {known}" + lone * (
            len(self.classes) == 1
        )

    def use(self, images: int) -> DataUse:
        return DataUse(source=self.name, images=images, split_seed=self.split_seed)


def from_splits(origin: Path, splits: Sequence[Split], names: Sequence[str] | None) -> Dataset:
    """Make a data set from its training and test splits, or from its only one."""
    count = 1 + max(int(split.labels.max()) for split in splits)
    classes = tuple(map(str, range(count) if names is None else names))
    if len(classes) < count:
        raise InputError(f"{origin} has the label {count - 1}, but names only {len(classes)} classes")
    if len(set(classes)) < len(classes):
        raise InputError(f"{origin} gives two classes the same name")
    return Dataset(origin.resolve().name, classes, splits[0], splits[1] if len(splits) > 1 else None)


def from_files(name: str, splits: Sequence[Mapping[Path, str]], notes: Sequence[str]) -> Dataset:
    """Make a data set from each file's class, which is empty for all of unlabelled data."""
    classes = in_order({label for split in splits for label in split.values()})
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{name} has {len(classes):,} classes: the limit is {MAX_CLASSES:,}")
    place, labelled = {label: index for index, label in enumerate(classes)}, any(classes)
    train, *test = (
        Split(np.array(list(split), object), np.array([place[label] for label in split.values()], np.int64))
        for split in splits
    )
    dataset = Dataset(name, tuple(classes), train, test[0] if test else None, numbered=False, notes=tuple(notes))
    return dataset if labelled else replace(dataset, classes=(), labelling="none")


def in_order(names: Iterable[str]) -> list[str]:
    """Sort class names. Classes called 0 to 11 keep their numbers, where plain sorting would put 10 before 2."""
    return sorted(names, key=lambda name: (int(name) if is_number(name) else -1, name))
