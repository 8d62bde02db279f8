"""Choosing images fit for calibration."""

import numpy as np

from ..datasets import Dataset, Fingerprints, Split
from ..runtime.errors import InputError
from ..runtime.images import Pixels
from ..runtime.schema import InputShape

CALIBRATION_IMAGES = 512
MIN_IMAGES = 16

_CALIBRATION_PIXELS = 128 * 224 * 224

# An image that was scaled to [0, 1] and then stored as bytes spans one grey level, or none.
_BLANK_SPAN = 1


def calibration_count(shape: InputShape) -> int:
    """Return how many images to calibrate on. A large image shows each layer more values, and takes longer."""
    return max(4 * MIN_IMAGES, min(CALIBRATION_IMAGES, _CALIBRATION_PIXELS // (shape.height * shape.width)))


def calibration_split(dataset: Dataset, count: int = CALIBRATION_IMAGES) -> Split:
    return dataset.train[dataset.train.order(0)[:count]]


def calibration_images(dataset: Dataset, shape: InputShape, count: int = CALIBRATION_IMAGES) -> Pixels:
    """Return a seeded sample of the training split. Refuse a sample that would silently ruin the INT8 model."""
    return _checked(dataset, calibration_split(dataset, count).pixels(shape))


def sparing_calibration_images(dataset: Dataset, shape: InputShape, seen: Fingerprints) -> Pixels:
    """Return calibration images, few of them unseen if the data has no splits: an audit takes all its unseen ones."""
    pixels = calibration_split(dataset, calibration_count(shape)).pixels(shape)
    if dataset.split_seed is not None:
        unseen = ~seen.contains(pixels)
        pixels = pixels[~unseen | (unseen.cumsum() <= max(2 * MIN_IMAGES, len(dataset.train) // 4))]
    return _checked(dataset, pixels)


def _checked(dataset: Dataset, pixels: Pixels) -> Pixels:
    blank = np.ptp(pixels, axis=(1, 2)).max(axis=1) <= _BLANK_SPAN
    if blank.mean() > 0.5:
        raise InputError(
            f"cannot calibrate on {dataset.name}: {blank.sum()} of {len(pixels)} images are blank "
            f"(or were scaled to [0, 1] before being stored as 0-255 bytes)"
        )
    distinct = len({image.tobytes() for image in pixels[~blank]})
    if distinct < MIN_IMAGES:
        raise InputError(
            f"cannot calibrate on {dataset.name}: it takes at least {MIN_IMAGES} different training images, "
            f"and there {'is only one' if distinct == 1 else f'are only {distinct}'}"
        )
    return pixels
