"""Snow, frost, fog and daylight."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from .canvas import Image, as_uint8, coarse_shape, enlarge, streaked, zoomed

_LUMA = np.array([0.299, 0.587, 0.114])
_ICE = np.array([0.88, 0.96, 1.0])


def snow(
    image: Image,
    rng: Generator,
    mean: float,
    deviation: float,
    zoom: float,
    threshold: float,
    radius: float,
    sigma: float,
    weight: float,
) -> Image:
    flakes = zoomed(rng.normal(mean, deviation, (*coarse_shape(image), 1)), zoom)
    flakes = streaked(as_uint8(flakes * (flakes >= threshold)) / 255, radius, sigma, rng.uniform(-135, -45))
    layer = enlarge(flakes[..., 0], image)
    grey = image if image.shape[2] == 1 else (image @ _LUMA)[..., None]
    return weight * image + (1 - weight) * np.maximum(image, 1.5 * grey + 0.5) + layer + layer[::-1, ::-1]


def frost(image: Image, rng: Generator, image_weight: float, frost_weight: float) -> Image:
    """Add needles of ice on an uneven glaze. The published frost is photographs, whose licence is unclear."""
    shape = coarse_shape(image)
    glaze = ndimage.gaussian_filter(rng.normal(size=shape), 4, mode="wrap")
    seeds = (rng.random((3, *shape, 1)) < 0.05).astype(np.float64)
    needles = sum(streaked(points, 3, 3, rng.uniform(0, 360))[..., 0] for points in seeds)
    texture = (0.45 + 1.5 * glaze + 1.1 * needles + rng.normal(0, 0.04, shape)).clip(0, 1)
    tint = _ICE if image.shape[2] == 3 else _ICE @ _LUMA
    return image_weight * image + frost_weight * enlarge(texture, image) * tint


def fog(image: Image, rng: Generator, strength: float, decay: float) -> Image:
    height, width = coarse_shape(image)
    cloud = _diamond_square(32, decay, rng)[np.arange(height) % 32][:, np.arange(width) % 32]
    return (image + strength * enlarge(cloud, image)) * image.max() / (image.max() + strength)


def brightness(image: Image, rng: Generator, amount: float) -> Image:
    """Raise HSV's value, which is the largest channel, and keep hue and saturation."""
    value = image.max(axis=2, keepdims=True)
    return np.minimum(value + amount, 1) * np.divide(image, value, out=np.ones_like(image), where=value > 0)


def _diamond_square(side: int, decay: float, rng: Generator) -> Image:
    """A fractal height map in [0, 1] that wraps at its edges. Each level doubles its resolution."""
    heights, amplitude = np.zeros((1, 1)), 1.0

    def jitter(mean: Image) -> Image:
        return mean + rng.uniform(-amplitude, amplitude, mean.shape)

    while len(heights) < side:
        across, down = heights + np.roll(heights, -1, 1), heights + np.roll(heights, -1, 0)
        centres = jitter((across + np.roll(across, -1, 0)) / 4)
        finer = np.empty((2 * len(heights),) * 2)
        finer[::2, ::2], finer[1::2, 1::2] = heights, centres
        finer[::2, 1::2] = jitter((across + centres + np.roll(centres, 1, 0)) / 4)
        finer[1::2, ::2] = jitter((down + centres + np.roll(centres, 1, 1)) / 4)
        heights, amplitude = finer, amplitude / decay**2
    return (heights - heights.min()) / np.ptp(heights)
