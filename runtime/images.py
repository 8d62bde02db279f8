"""The one route from files and arrays to a model's input, shared by training, audits and prediction."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from .colour import as_shown, in_mode
from .decoding import FORMAT_NAMES, Decoded, decoded
from .errors import InputError
from .schema import InputShape
from .threads import in_threads

__all__ = [
    "DESKTOP_LITTER", "FORMAT_NAMES", "Batch", "Pixels", "as_pixels", "fit", "fit_all", "is_image_file", "is_stray",
    "read_all", "stored_shape", "to_batch",
]  # fmt: skip

Pixels = NDArray[np.uint8]
"""Images as stored: NHWC, 0 to 255."""
Batch = NDArray[np.float32]
"""Images as a graph takes them: NCHW, 0 to 1."""

OneImage = NDArray[Any] | Image.Image | str | os.PathLike[str]
Images = OneImage | Sequence[OneImage]

DESKTOP_LITTER = (".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini")

_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff"}
_SUFFIXES |= {".webp", ".avif", ".heic", ".heif", ".hif"}
_CHANNEL_COUNTS = (1, 3, 4)
_MOST_SCALED = 16
"""An image that is more times as long as it is wide could fill the memory if it were scaled whole."""
_OVERSAMPLING = 2
"""A reduced JPEG keeps this many times the side that it is scaled to, so the model's own filter still shapes it."""
_LIGHT_FILE = 8_000
"""A file of fewer bytes takes less time to decode than to hand to a thread."""


def is_stray(path: Path) -> bool:
    """Return whether `path` is something that a desktop or an archiver left behind."""
    return path.name.startswith(".") or path.name in DESKTOP_LITTER


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not is_stray(path)


def read_fitted(file: Path | BinaryIO, shape: InputShape, name: str | None = None) -> Pixels:
    """Read an image file as a model of that input shape sees it. The result is HWC."""
    reduces = shape.reduces_jpegs and shape.interpolation != "nearest"  # That one picks pixels, and averages none.
    least_side = _OVERSAMPLING * max(shape.resize or 0, shape.height, shape.width) if reduces else None
    with decoded(file, name, least_side=least_side) as photo:
        return _fitted(photo, shape)


def read_all(files: Sequence[Path], shape: InputShape) -> Pixels:
    pixels = np.empty((len(files), *shape.hwc), np.uint8)
    for index, image in enumerate(in_threads(partial(read_fitted, shape=shape), files, light=_are_light(files))):
        pixels[index] = image
    return pixels


def stored_shape(file: Path) -> tuple[int, int, int]:
    """Return the height, width and channels of an image file, as a viewer shows the image."""
    with decoded(file, least_side=1) as photo:
        return photo.size[1], photo.size[0], len(photo.image.getbands())


def _are_light(images: Sequence[OneImage]) -> bool:
    """Whether they are in memory already, or are files whose first is tiny."""
    files = [Path(image) for image in images if isinstance(image, (str, os.PathLike))]
    with suppress(OSError, ValueError):  # Reading it will say what is wrong.
        return not 0 < len(files) == len(images) or files[0].stat().st_size < _LIGHT_FILE
    return True


def fit(image: Image.Image, shape: InputShape) -> Pixels:
    """Convert, scale and centre-crop one image. Returns HWC."""
    return _fitted(Decoded(image, image.size), shape)


def _fitted(photo: Decoded, shape: InputShape) -> Pixels:
    image = in_mode(photo.image, "L" if shape.channels == 1 else "RGB")
    size, method = (shape.width, shape.height), Image.Resampling[shape.interpolation.upper()]
    scaled, window = _window(photo.size, shape)
    if photo.reduction == 1 and (shape.resize is None or (image.size == size and not shape.cropping)):
        image = image.resize(size, method) if shape.stretch else ImageOps.fit(image, size, method)
    elif photo.reduction == 1 and shape.cropping and scaled.prod() <= _MOST_SCALED * (shape.resize or 0) ** 2:
        image = image.resize(tuple(scaled.tolist()), method).crop(tuple(window))
    else:  # Without scaling the part that is cut off. That moves a few pixels by one grey level.
        box = window * np.tile(photo.size, 2) / np.tile(scaled, 2) / photo.reduction + np.tile(photo.corner, 2)
        image = image.resize(size, method, tuple(box.clip(0, np.tile(image.size, 2))))
    return np.asarray(image).reshape(shape.hwc)


def _window(own: tuple[int, int], shape: InputShape) -> tuple[NDArray[Any], NDArray[Any]]:
    """The width and height to which an image is scaled, and the box that is then cut from its centre."""
    size = np.array([shape.width, shape.height])
    if shape.resize is None:
        scaled = size if shape.stretch else np.array(own) * (size / own).max()
        corner = (scaled - size) / 2
    else:
        scaled = np.full(2, shape.resize) if shape.stretch else np.array(own) * shape.resize // min(own)
        corner = (np.floor if shape.cropping == "transformers" else np.rint)((scaled - size) / 2)
    return scaled, np.concatenate([corner, corner + size])


def fit_all(pixels: Pixels, shape: InputShape) -> Pixels:
    if pixels.shape[1:] == shape.hwc:
        return pixels
    fitted = np.empty((len(pixels), *shape.hwc), np.uint8)
    for index, image in enumerate(pixels):
        fitted[index] = fit(as_shown(Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)), shape)
    return fitted


def to_batch(pixels: Pixels) -> Batch:
    return np.divide(pixels.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")


def as_pixels(images: NDArray[Any]) -> Pixels:
    """Check an NHWC array, and return its pixels on the 8-bit grid."""
    check_array(images)
    return images if images.dtype == np.uint8 else np.rint(images * 255).astype(np.uint8)


def check_array(images: NDArray[Any]) -> None:
    """Refuse anything but NHWC images that are uint8, or float in [0, 1]."""
    if images.ndim != 4 or images.shape[-1] not in _CHANNEL_COUNTS or 0 in images.shape[1:]:
        raise InputError(
            f"images must be laid out (count, height, width, channels) with 1, 3 or 4 channels, not {images.shape}"
        )
    if images.dtype == np.uint8 or not len(images):
        return
    if images.dtype.kind != "f":
        raise InputError(f"images must be uint8, or float in [0, 1], not {images.dtype}")
    low, high = images.min(axis=(1, 2, 3)), images.max(axis=(1, 2, 3))
    if (broken := ~(np.isfinite(low) & np.isfinite(high))).any():
        raise InputError(f"image {broken.argmax()} has NaN or infinite pixels")
    if (outside := (low < -1e-5) | (high > 1 + 1e-5)).any():
        first = outside.argmax()
        raise InputError(
            f"float images must be in [0, 1], but image {first} runs from {low[first]:g} to {high[first]:g}: "
            f"give 0-255 values as uint8, and do not normalise them"
        )


def batches(images: Images, shape: InputShape, size: int) -> Iterator[Batch]:
    """Yield any accepted form of images as model input, decoded `size` at a time."""
    if isinstance(images, (Image.Image, str, os.PathLike)):
        images = [images]
    if isinstance(images, Sequence):
        for start in range(0, len(images), size):
            part = images[start : start + size]
            yield np.concatenate(list(in_threads(partial(_prepare_one, shape=shape), part, light=_are_light(part))))
        return
    stack = _as_stack(np.asarray(images), shape)
    for start in range(0, len(stack), size):
        yield _prepare_stack(stack[start : start + size], shape)


def _prepare_one(image: OneImage, shape: InputShape) -> Batch:
    if isinstance(image, (str, os.PathLike)):
        return to_batch(read_fitted(Path(image), shape)[None])
    if isinstance(image, Image.Image):
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # Not otherwise: a copy loses a TIFF's tags.
            image = ImageOps.exif_transpose(image)
        return to_batch(fit(as_shown(image), shape)[None])
    stack = _as_stack(np.asarray(image), shape)
    if len(stack) != 1:
        raise InputError(f"each item of a list must be one image, not an array of shape {np.shape(image)}")
    return _prepare_stack(stack, shape)


def _prepare_stack(stack: NDArray[Any], shape: InputShape) -> Batch:
    if stack.dtype != np.uint8 and stack.shape[1:] == shape.hwc:
        # Not rounded: a caller's adversarial example may lie between two grey levels.
        return np.ascontiguousarray(stack.transpose(0, 3, 1, 2), np.float32)
    return to_batch(fit_all(as_pixels(stack), shape))


def _as_stack(array: NDArray[Any], shape: InputShape) -> NDArray[Any]:
    """Read HW, HWC, NHW and NHWC alike as NHWC."""
    if array.ndim == 2:
        array = array[None, :, :, None]
    elif array.ndim == 3 and array.shape[-1] in _CHANNEL_COUNTS:
        array = array[None]
    elif array.ndim == 3:
        if shape.channels == len(array) == 3:
            raise InputError(
                f"an array of shape {array.shape} may be one channels-first image or three grey ones: "
                f"put the channels last"
            )
        array = array[..., None]
    check_array(array)
    return array
