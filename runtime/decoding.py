"""Opening an image file. A JPEG that is far larger than needed is decoded at a half, a quarter or an eighth."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from pillow_heif import register_heif_opener

from .colour import as_shown
from .errors import InputError, reading

MAX_PIXELS = 80_000_000
FORMAT_NAMES = "JPEG, PNG, HEIC, AVIF, WebP, TIFF, BMP, GIF and PPM"

register_heif_opener()
# Named one by one because some of Pillow's other decoders hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "HEIF")
_MUCH_LARGER = 3
_MOST_SHARED_PIXELS = 13_000_000
"""A small file can unpack to a large image, so those beyond a phone's usual size take turns."""
_ONE_AT_A_TIME = threading.Lock()

# The EXIF orientations that swap the sides, and that bring the stored right or bottom edge to the left or the top.
_SWAPPED, _TO_THE_LEFT, _TO_THE_TOP = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)


@dataclass(frozen=True)
class Decoded:
    """An upright 8-bit grey or RGB image."""

    image: Image.Image
    size: tuple[int, int]
    """The photo's own width and height."""
    reduction: int = 1
    corner: tuple[float, float] = (0, 0)
    """Where the photo starts in `image`, whose sides were rounded up when it was reduced."""


@contextmanager
def decoded(file: Path | BinaryIO, name: str | None = None, *, least_side: int | None = None) -> Iterator[Decoded]:
    """Decode an image file. With `least_side`, reduce a much larger JPEG as far as leaves both sides that long."""
    name = name or str(file)
    with ExitStack() as held:
        with reading(name, "an image that can be read"):
            image = held.enter_context(_opened(file))
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise InputError(f"{name} is {width}x{height}: the limit is {MAX_PIXELS:,} pixels")
            reduction = _reduce(image, least_side) if least_side else 1
            if width * height / (1 if image.info.get("progressive") else reduction**2) > _MOST_SHARED_PIXELS:
                held.enter_context(_ONE_AT_A_TIME)
            orientation = image.getexif().get(ExifTags.Base.Orientation) if reduction > 1 else None
            ImageOps.exif_transpose(image, in_place=True)  # A photo is large, so it is copied only where it must be.
            shown = as_shown(image, name)
        size = shown.size if reduction == 1 else (height, width) if orientation in _SWAPPED else (width, height)
        left = (shown.width - size[0] / reduction) * (orientation in _TO_THE_LEFT)
        top = (shown.height - size[1] / reduction) * (orientation in _TO_THE_TOP)
        yield Decoded(shown, size, reduction, (left, top))


def _reduce(image: Image.Image, least_side: int) -> int:
    """Returns the factor by which it will be decoded smaller."""
    width, large = image.width, min(image.size) >= _MUCH_LARGER * least_side
    drafted = large and isinstance(image, JpegImageFile) and image.draft(None, (least_side, least_side))
    return round(width / drafted[1][2]) if drafted else 1


def _opened(file: Path | BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:  # Pillow's message only repeats the file's name.
        raise ValueError(f"those are {FORMAT_NAMES}, and a TIFF with float or 32-bit pixels must be grey") from None
