"""Which images an audit uses, and how many."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..datasets import Fingerprints, Split
from ..runtime.images import Pixels, to_batch
from ..runtime.schema import InputShape

PLANNED_SIZES = (500, 2_000, 10_000)

_DECODE_AT_ONCE = 64


def planned_sizes(available: int, samples: int | None) -> list[int]:
    """The sample sizes at which a verdict may be drawn. They are fixed in advance and share the error rate."""
    return sorted({min(size, available) for size in (PLANNED_SIZES if samples is None else [samples])})


class Sampler:
    """A split's images in a seeded order, without those in `seen` and without repeats.

    A repeat is no new evidence: a thousand copies of one image must not narrow an interval.
    """

    def __init__(self, split: Split, shape: InputShape, seen: Fingerprints, seed: int) -> None:
        self.taken = self.seen = self.repeated = 0
        self._stream = self._images(split[split.order(seed)], shape, seen)

    def take(self, count: int) -> tuple[Tensor, Tensor] | None:
        """Up to `count` more images with their labels, or None once there are no more."""
        pairs = list(islice(self._stream, count))
        if not pairs:
            return None
        self.taken += len(pairs)
        pixels, labels = zip(*pairs, strict=True)
        return torch.from_numpy(to_batch(np.concatenate(pixels))), torch.tensor(labels)

    def _images(self, split: Split, shape: InputShape, seen: Fingerprints) -> Iterator[tuple[Pixels, int]]:
        given = Fingerprints()
        for start in range(0, len(split), _DECODE_AT_ONCE):
            part = split[start : start + _DECODE_AT_ONCE]
            for image, label in zip(part.pixels(shape)[:, None], part.labels.tolist(), strict=True):
                if seen.contains(image)[0]:
                    self.seen += 1
                elif given.contains(image)[0]:
                    self.repeated += 1
                else:
                    given.add(image)
                    yield image, label
