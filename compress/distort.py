"""Unusual images to calibrate and fine-tune on.

None is one of the audit's corruptions, or that check would no longer stand for corruptions that nobody foresaw.
"""

import numpy as np
import torch

from ..runtime.images import Pixels, to_batch

_SHIFT = 1 / 16


def moved_copies(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Return a copy of each image, shifted a little with its edge repeated. Half of the copies are mirrored."""
    moved = np.empty_like(pixels)
    for image, copy in zip(pixels, moved, strict=True):
        rows, columns = (np.arange(side) + round(rng.uniform(-_SHIFT, _SHIFT) * side) for side in image.shape[:2])
        image.take(rows, 0, mode="clip").take(columns[:: rng.choice([-1, 1])], 1, copy, mode="clip")
    return moved


def distorted_copies(pixels: Pixels, rng: np.random.Generator) -> torch.Tensor:
    """Return each image blended with another, which may be a negative, and with a box of one colour laid over it."""
    images = to_batch(pixels)
    count, channels, height, width = images.shape
    others, negative = images[rng.permutation(count)], rng.random((count, 1, 1, 1)) < 0.5
    images += rng.uniform(0, 0.5, (count, 1, 1, 1)) * (np.where(negative, 1 - others, others) - images)
    for image in images:
        (top, left), (down, across) = rng.integers([height, width]), rng.integers([height // 2 + 1, width // 2 + 1])
        image[:, top : top + down, left : left + across] = rng.random((channels, 1, 1))
    return torch.from_numpy(images)
