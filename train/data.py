"""Images for training, kept as bytes and turned into tensors a batch at a time."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from ..datasets import Dataset, Fingerprints, Split, load_dataset
from ..runtime.errors import InputError, describe, writing
from ..runtime.images import Pixels
from ..runtime.progress import Progress
from ..runtime.schema import DataUse, InputShape
from .options import TrainOptions
from .processes import ProcessGroup

# Both papers' models were designed for thumbnails, and a full-size photo would take them hours an epoch.
_LARGEST_NATIVE_SIDE = 96
_DEFAULT_SIDE = 32
_DECODE_BYTES = 2**20
_EVALUATION_BATCH = 128
_MOST_VALIDATION = 1000
_LEAST_VALIDATION = 50
"""Fewer would pick an epoch by chance."""


def as_input(pixels: Tensor) -> Tensor:
    """Convert NHWC uint8 to NCHW in [0, 1]: the tensor that the runtime makes of the same pixels."""
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


@dataclass(frozen=True)
class DeviceImages:
    pixels: Pixels
    labels: Tensor
    device: torch.device

    @classmethod
    def decode(
        cls, split: Split, shape: InputShape, device: torch.device, near: Path, progress: Progress
    ) -> "DeviceImages":
        """Decode a split's files once, into a nameless file on the disk of `near`, so they need not fit in memory."""
        if split.items.shape[1:] == shape.hwc or not len(split):
            return cls(split.items, torch.tensor(split.labels), device)
        count = max(1, _DECODE_BYTES // int(np.prod(shape.hwc)))
        folder = next(parent for parent in near.resolve().parents if parent.exists())
        with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
            for start in range(0, len(split), count):
                file.write(split[start : start + count].pixels(shape).tobytes())
                progress("reading images", min(start + count, len(split)), len(split))
            file.flush()
            return cls(
                np.memmap(file, np.uint8, "r", shape=(len(split), *shape.hwc)), torch.tensor(split.labels), device
            )

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, count: int) -> "DeviceImages":
        return DeviceImages(self.pixels[:count], self.labels[:count], self.device)

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        pixels = torch.from_numpy(np.asarray(self.pixels[rows.numpy()]))
        return as_input(pixels.to(self.device)), self.labels[rows].to(self.device)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.batch, torch.arange(len(self)).split(_EVALUATION_BATCH))


@dataclass(frozen=True)
class TrainingData:
    shape: InputShape
    classes: tuple[str, ...]
    use: DataUse
    train: DeviceImages
    validation: DeviceImages
    """Taken from the training split, to pick the epoch."""
    test: DeviceImages
    notes: tuple[str, ...]

    def fingerprints(self) -> Fingerprints:
        """Return the fingerprints of the images that had a say in the weights."""
        seen = Fingerprints()
        for part in (self.train, self.validation):
            seen.add(part.pixels)
        return seen


def prepare(options: TrainOptions, group: ProcessGroup, out: Path, progress: Progress) -> TrainingData:
    seed = options.get("seed", 0)
    dataset = group.leader_first(lambda: load_dataset(options.get("data", ""), progress=progress)).with_test_split(seed)
    if dataset.labelling == "none":
        raise InputError(f"{dataset.name} has no labels: put its images in a folder for each class, or give a table")
    if len(np.unique(dataset.train.labels)) < 2:
        raise InputError(f"{dataset.name} has training images of only one class, and a classifier needs two")
    splits = *_hold_out(dataset, options.get("validation"), seed), dataset.test or dataset.train[np.arange(0)]
    shape, scaling = _input_shape(dataset.train, options.get("size"))
    # All are decoded now, so that a broken test image cannot cost a finished run.
    decoded = (DeviceImages.decode(split, shape, group.device, out, progress) for split in splits)
    return TrainingData(shape, dataset.classes, dataset.use(len(splits[0])), *decoded, notes=(*dataset.notes, *scaling))


def _hold_out(dataset: Dataset, wanted: int | None, seed: int) -> tuple[Split, Split]:
    split, count = dataset.train, len(dataset.train)
    if wanted is None:
        wanted = min(_MOST_VALIDATION, count // 10) if count // 10 >= _LEAST_VALIDATION else 0
    if wanted > count // 2:
        raise InputError(f"validation may take up to half of the {count:,} training images, not {wanted:,}")
    rest, held = split.divided(wanted / count, seed)
    if abs(len(held) - wanted) <= wanted / 10:
        return rest, held
    order = split.order(seed)  # The classes are too small to give each its share.
    return split[order[wanted:]], split[order[:wanted]]


def _input_shape(split: Split, size: int | None) -> tuple[InputShape, list[str]]:
    """With a note, if the images are scaled without the user's asking."""
    shapes, notes = split.native_shapes(), []
    (height, width), *other_sizes = {shape[:2] for shape in shapes}
    if size is not None:
        height = width = size
    elif other_sizes or max(height, width) > _LARGEST_NATIVE_SIDE:
        height = width = _DEFAULT_SIDE
        notes.append(f"the images are scaled and cropped to {width}x{height}; --size sets another side")
    try:
        channels = 1 if all(shape[2] == 1 for shape in shapes) else 3
        return InputShape(channels=channels, height=height, width=width, reduces_jpegs=True), notes
    except ValidationError as error:
        raise InputError(describe(error)) from error
