"""Defocus, frosted glass, motion and zoom."""

import math

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from .canvas import Image, as_uint8, filtered, scale, streaked, zoomed


def defocus(image: Image, rng: Generator, radius: float, sigma: float) -> Image:
    radius, softening = radius * scale(image), round(scale(image))
    half_side = math.ceil(radius) + softening
    rows, columns = np.ogrid[-half_side : half_side + 1, -half_side : half_side + 1]
    disk = (rows**2 + columns**2 <= radius**2).astype(np.float64)
    kernel = ndimage.gaussian_filter(disk, sigma * scale(image), mode="constant", radius=softening)
    return filtered(image, kernel, mirror=True)


def glass(image: Image, rng: Generator, sigma: float, passes: int) -> Image:
    """Copy to each pixel one above it or to its left. The published generator means to swap them, but only copies."""
    sigmas, shift = (sigma * scale(image), sigma * scale(image), 0), round(scale(image))
    image = as_uint8(ndimage.gaussian_filter(image, sigmas, mode="nearest")) / 255
    places = np.indices(image.shape[:2])
    movable = (places > shift).all(axis=0)
    for _ in range(passes):
        image = image[tuple(places - movable * rng.integers(0, shift + 1, places.shape))]
    return ndimage.gaussian_filter(image, sigmas, mode="nearest")


def motion(image: Image, rng: Generator, radius: float, sigma: float) -> Image:
    return streaked(image, radius * scale(image), sigma * scale(image), rng.uniform(-45, 45))


def zoom(image: Image, rng: Generator, count: int) -> Image:
    return sum((zoomed(image, 1 + step / 100) for step in range(count)), image) / (count + 1)
