"""Synthetic images whose recorded logits show that an engine computes a graph correctly."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from .images import Batch, Pixels, to_batch
from .schema import InputShape, Precision

__all__ = ["TOLERANCE", "logit_error", "probe_images"]

# Shares of the largest logit. Another engine's kernels must pass, and a wrong graph must not.
TOLERANCE: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.05, "bf16": 0.1, "int8": 0.2}


def probe_images(shape: InputShape) -> Batch:
    """Return the probe images, which are part of the bundle format."""
    return to_batch(_probe_pixels(*shape.hwc))


@lru_cache(maxsize=2)
def _probe_pixels(height: int, width: int, channels: int) -> Pixels:
    """Integer arithmetic gives every NumPy the same pixels."""
    y, x, channel = np.indices((height, width, channels), dtype=np.int64)
    across, down = 255 * x // width, 255 * y // height
    patterns = [
        (across + down) // 2 + 20 * channel,
        230 - ((across - 128) ** 2 + (down - 96 - 32 * channel) ** 2) // 64,
        64 + 128 * ((across // 64 + down // 64 + channel) % 2),
        96 + (31 * x * x + 17 * y * y + 7 * x * y + 13 * channel) % 64,
    ]
    return np.clip(patterns, 0, 255).astype(np.uint8)


def logit_error(found: ArrayLike, expected: ArrayLike) -> float:
    """Return the largest difference as a share of the largest expected logit, or infinity if they do not compare."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return float("inf")
    return float(np.abs(found - expected).max() / max(1.0, np.abs(expected).max()))
