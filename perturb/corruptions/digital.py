"""What sensors and software do to an image."""

import io

import numpy as np
import PIL.Image
from numpy.random import Generator
from scipy import ndimage

from .canvas import Image, as_uint8, coarse_shape, enlarge, scale


def gaussian_noise(image: Image, rng: Generator, sigma: float) -> Image:
    return image + rng.normal(0, sigma, image.shape)


def shot_noise(image: Image, rng: Generator, photons: float) -> Image:
    return rng.poisson(image * photons) / photons


def impulse_noise(image: Image, rng: Generator, share: float) -> Image:
    return np.where(rng.random(image.shape) < share, rng.integers(0, 2, image.shape), image)


def contrast(image: Image, rng: Generator, factor: float) -> Image:
    means = image.mean(axis=(0, 1))
    return means + factor * (image - means)


def elastic(image: Image, rng: Generator, alpha: float, sigma: float, jitter: float) -> Image:
    """Warp the image by a random affine map, and then by a smooth random displacement of each pixel."""
    size = np.array(image.shape[:2])
    anchors = size // 2 + max(1, size.min() // 3) * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = anchors + rng.uniform(-1, 1, (3, 2)) * jitter * min(size.min() / 32, scale(image))
    affine = np.linalg.solve(np.column_stack([moved, np.ones(3)]), anchors)
    places = np.indices(image.shape[:2])
    image = _sampled(image, np.tensordot(affine[:2].T, places, 1) + affine[2][:, None, None], "mirror")
    fields = ndimage.gaussian_filter(rng.uniform(-1, 1, (2, *coarse_shape(image))), (0, sigma, sigma), truncate=3)
    shifts = np.stack([enlarge(fields[axis], image)[..., 0] for axis in (0, 1)])
    return _sampled(image, places + alpha * scale(image) * shifts, "reflect")


def pixelate(image: Image, rng: Generator, share: float) -> Image:
    picture, box = _picture(image), PIL.Image.Resampling.BOX
    small = picture.resize((max(1, int(share * picture.width)), max(1, int(share * picture.height))), box)
    return np.asarray(small.resize(picture.size, box)).reshape(image.shape) / 255


def jpeg(image: Image, rng: Generator, quality: int) -> Image:
    _picture(image).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(PIL.Image.open(file)).reshape(image.shape) / 255


def _sampled(image: Image, places: Image, border: str) -> Image:
    channels = [ndimage.map_coordinates(channel, places, order=1, mode=border) for channel in image.transpose(2, 0, 1)]
    return np.stack(channels, axis=2)


def _picture(image: Image) -> PIL.Image.Image:
    return PIL.Image.fromarray(as_uint8(image[..., 0] if image.shape[2] == 1 else image))
