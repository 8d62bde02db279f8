"""Images for training, kept as bytes and turned into tensors a batch at a time."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..datasets import Split
from ..runtime.images import Pixels
from ..runtime.progress import Progress
from ..runtime.schema import InputShape

# Both papers' models were designed for thumbnails, and a full-size photo would take them hours an epoch.
_LARGEST_NATIVE_SIDE = 96
_DEFAULT_SIDE = 32
_DECODE_BYTES = 2**20
_EVALUATION_BATCH = 128


def input_shape(split: Split, size: int | None) -> InputShape:
    shapes = split.native_shapes()
    (height, width), *other_sizes = {shape[:2] for shape in shapes}
    if size is not None:
        height = width = size
    elif other_sizes or max(height, width) > _LARGEST_NATIVE_SIDE:
        height = width = _DEFAULT_SIDE
    return InputShape(channels=1 if all(shape[2] == 1 for shape in shapes) else 3, height=height, width=width)


def as_input(pixels: Tensor) -> Tensor:
    """NHWC uint8 as NCHW in [0, 1]: the tensor that the runtime makes of the same pixels."""
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


@dataclass(frozen=True)
class Images:
    pixels: Pixels
    labels: Tensor
    device: torch.device

    @classmethod
    def decode(cls, split: Split, shape: InputShape, device: torch.device, near: Path, progress: Progress) -> "Images":
        """Files are decoded once, into a nameless file on the disk of `near`, so that they need not fit in memory."""
        if split.items.shape[1:] == shape.hwc or not len(split):
            return cls(split.items, torch.tensor(split.labels), device)
        count = max(1, _DECODE_BYTES // int(np.prod(shape.hwc)))
        folder = next(parent for parent in near.resolve().parents if parent.exists())
        with tempfile.TemporaryFile(dir=folder) as file:
            for start in range(0, len(split), count):
                file.write(split[start : start + count].pixels(shape).tobytes())
                progress("reading images", min(start + count, len(split)), len(split))
            file.flush()
            return cls(
                np.memmap(file, np.uint8, "r", shape=(len(split), *shape.hwc)), torch.tensor(split.labels), device
            )

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        pixels = torch.from_numpy(np.asarray(self.pixels[rows.numpy()]))
        return as_input(pixels.to(self.device)), self.labels[rows].to(self.device)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.batch, torch.arange(len(self)).split(_EVALUATION_BATCH))
