"""Which images an audit uses, and how many."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..datasets import Fingerprints, Split
from ..graph import twin_batch
from ..runtime.images import Pixels, to_batch
from ..runtime.schema import InputShape
from .copies import Copies

PLANNED_SIZES = (500, 2_000, 10_000)

_DECODE_AT_ONCE = 16


def planned_sizes(available: int, samples: int | None, fewest: int = 0) -> list[int]:
    """Fix in advance the sample sizes at which a verdict may be drawn, which share the error rate."""
    return sorted(
        {
            min(size, available)
            for size in ([max(size, fewest) for size in PLANNED_SIZES] if samples is None else [samples])
        }
    )


def chunk_size(shape: InputShape) -> int:
    """Size a chunk above a twin's batch, so that the few images that need long attacks can share one."""
    return min(250, 4 * twin_batch(shape))


def trial_size(shape: InputShape) -> int:
    """Size the sample that a model is first tried on."""
    return max(32, min(512, 128 * 224 * 224 // (shape.height * shape.width)))


@dataclass(frozen=True)
class Chunk:
    """The images that are measured, and saved, together."""

    indices: NDArray[np.int64]
    """Their positions in the audited split."""
    pixels: Pixels
    labels: Tensor
    """Each image's class, or the reference's decision for each of its labels."""
    shape: InputShape

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice) -> "Chunk":
        return Chunk(self.indices[rows], self.pixels[rows], self.labels[rows], self.shape)

    @property
    def images(self) -> Tensor:
        """The images as a graph takes them. They are made anew each time, since they take four times the memory."""
        return torch.from_numpy(to_batch(self.pixels))

    @cached_property
    def digest(self) -> str:
        parts = self.indices, self.pixels, self.labels.numpy()
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:32]


class Sampler:
    """A split's images in a seeded order, without those in `seen` and without copies or near copies.

    A repeat is no new evidence: a thousand copies of one image must not narrow an interval.
    """

    def __init__(self, split: Split, shape: InputShape, seen: Fingerprints, seed: int) -> None:
        self.taken = self.seen = 0
        self.copies: Counter[int] = Counter()
        """By label."""
        self.shape, self._given, self._seed = shape, (split, shape, seen), seed
        self._stream = self._images(split, split.order(seed), shape, seen)

    @property
    def share_new(self) -> float:
        """The share of the images drawn so far that were neither seen nor copies."""
        return self.taken / self._drawn if self.taken else 1

    def expected(self, share_new: float) -> int:
        """Estimate how many images it will have given in the end, if that share of the rest is new."""
        return self.taken + round(share_new * (len(self._given[0]) - self._drawn))

    @property
    def _drawn(self) -> int:
        return self.taken + self.seen + self.copies.total()

    def again(self, seed: int | None = None) -> "Sampler":
        """Start again, in the same order unless `seed` gives another."""
        return Sampler(*self._given, self._seed if seed is None else seed)

    def first(self, count: int) -> Chunk:
        return next(self.again().chunks(count))

    def take(self, count: int) -> Chunk | None:
        """Take up to `count` more images, or None once there are no more."""
        rows = list(islice(self._stream, count))
        if not rows:
            return None
        self.taken += len(rows)
        indices, pixels, labels = zip(*rows, strict=True)
        return Chunk(np.array(indices, np.int64), np.concatenate(pixels), torch.tensor(labels), self.shape)

    def chunks(self, size: int) -> Iterator[Chunk]:
        while chunk := self.take(size):
            yield chunk

    def _images(
        self, split: Split, order: NDArray[np.int64], shape: InputShape, seen: Fingerprints
    ) -> Iterator[tuple[int, Pixels, int]]:
        given = Copies()
        for start in range(0, len(order), _DECODE_AT_ONCE):
            indices = order[start : start + _DECODE_AT_ONCE]
            part = split[indices]
            for index, image, label in zip(indices, part.pixels(shape)[:, None], part.labels.tolist(), strict=True):
                if seen.contains(image)[0]:
                    self.seen += 1
                elif given.is_new(image, label):
                    yield index, image, label
                else:
                    self.copies[label] += 1
