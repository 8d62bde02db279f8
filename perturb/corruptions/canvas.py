"""Image operations that several corruptions share.

The published constants are in pixels of a 32x32 image. On larger images, lengths grow with the shorter side.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, signal

Image = NDArray[np.float64]
"""HWC, in [0, 1]."""


def scale(image: Image) -> float:
    return max(1.0, min(image.shape[:2]) / 32)


def coarse_shape(image: Image) -> tuple[int, int]:
    """Return the size at which to make a texture for this image."""
    return math.ceil(image.shape[0] / scale(image)), math.ceil(image.shape[1] / scale(image))


def enlarge(texture: Image, image: Image) -> Image:
    """Stretch a two-dimensional texture over the image."""
    factors = np.divide(image.shape[:2], texture.shape)
    return np.asarray(ndimage.zoom(texture, factors, order=1, mode="nearest", grid_mode=True))[..., None]


def as_uint8(image: Image) -> NDArray[np.uint8]:
    """Truncate the image to uint8, as in the published files. The nudge keeps an unchanged pixel at its level."""
    return (image.clip(0, 1) * 255 + 1e-6).astype(np.uint8)


def filtered(image: Image, kernel: Image, *, mirror: bool) -> Image:
    """Filter the image by a kernel whose centre is not zero. The kernel's empty border, most of a ray's, is skipped."""
    half_side, (rows, columns) = len(kernel) // 2, kernel.nonzero()
    padding = [(half_side - places.min(), places.max() - half_side) for places in (rows, columns)]
    padded = np.pad(image, [*padding, (0, 0)], "reflect" if mirror else "edge")
    kernel = kernel[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return signal.fftconvolve(padded, kernel[::-1, ::-1, None] / kernel.sum(), mode="valid", axes=(0, 1))


def streaked(image: Image, radius: float, sigma: float, degrees: float) -> Image:
    """Apply ImageMagick's motion blur: half of a Gaussian, along one ray."""
    half_side = 2 * math.ceil(radius)
    along, kernel = np.arange(half_side + 1), np.zeros((2 * half_side + 1,) * 2)
    rows, columns = (np.rint(along * f(math.radians(degrees))).astype(int) for f in (math.sin, math.cos))
    np.add.at(kernel, (half_side + rows, half_side + columns), np.exp(-0.5 * (along / sigma) ** 2))
    return filtered(image, kernel, mirror=False)


def zoomed(image: Image, factor: float) -> Image:
    """Magnify the image about its centre, and keep its size."""
    for axis in (0, 1):
        last = image.shape[axis] - 1
        source = (np.arange(last + 1) - last / 2) / factor + last / 2
        below = source.astype(int)
        share = np.expand_dims(source - below, [other for other in range(3) if other != axis])
        image = (1 - share) * image.take(below, axis) + share * image.take(np.minimum(below + 1, last), axis)
    return image
