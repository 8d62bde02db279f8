"""A decoded image as a viewer shows it: 8-bit grey or RGB, in sRGB, on white."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base as Tag

from .errors import InputError

_GREY_MODES = ("1", "L", "LA", "La")
_STRAIGHT_ALPHA = {"La": "LA", "RGBa": "RGBA"}
_WHITE_IS_ZERO = 0


def as_shown(image: Image.Image, name: str = "the image") -> Image.Image:
    """Return `image` as a viewer shows it, never changing it. A photo is large, so it is copied only where needed."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image, name)
    elif _tiff_bits(image) == 16 and image.getbbox(alpha_only=False) is None:  # Pillow keeps only the high bytes.
        raise _too_dark(name)
    mode, clearness = "L" if image.mode in _GREY_MODES else "RGB", None
    if image.has_transparency_data:
        image = in_mode(image, _STRAIGHT_ALPHA.get(image.mode, f"{mode}A"))
        clearness = ImageOps.invert(image.getchannel("A"))
    if image.mode != "CMYK":
        image = in_mode(image, mode)
    if profile and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    image = in_mode(image, mode)
    if clearness:
        image.paste("white", mask=clearness)  # Dropping the alpha channel made this a copy.
    return image


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to convert. Cameras embed sRGB under many names, so it is known by what it does."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # Viewers too ignore a profile that is damaged, or is for other channels.
        return None
    levels = np.array([0, 4, 10, 20, 40, 80, 128, 190, 255], np.uint8)
    colours = in_mode(Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)), mode)
    change = np.asarray(transform.apply(colours), np.int16) - np.asarray(in_mode(colours, "RGB"))
    return transform if np.abs(change).max() > 1 else None


def _eight_bit(image: Image.Image, name: str) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, where it needs scaling."""
    values = np.array(image, np.float32)
    clear = values == image.info["transparency"] if "transparency" in image.info else None
    values *= 255 / _white(image, float(values.min()), float(values.max()), name)
    levels = np.rint(values, out=values).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 255 - levels
    return Image.fromarray(levels if clear is None else np.stack([levels, ~clear * np.uint8(255)], -1))


def _white(image: Image.Image, low: float, high: float, name: str) -> int:
    """The value that stands for white. Refuses an image whose scale could only be guessed."""
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} has NaN or infinite pixels")
    found = f"from {low:g} to {high:g}"
    if image.mode == "F":
        if low < -1e-5 or high > 1 + 1e-5:
            raise InputError(f"{name} has float pixels {found}, and floats must be in [0, 1]: save it with 8 bits")
        return 1
    if image.mode == "I" and image.format != "PPM":  # Pillow puts a 16-bit PGM in this mode too.
        if low >= 0 and high <= 255:
            return 255
        if low < 0 or high > 65535 or image.format == "TIFF":
            raise InputError(
                f"{name} has signed or 32-bit pixels {found}, which do not say what is white: "
                f"save it with 8 or 16 unsigned bits"
            )
    if _tiff_bits(image) == 12:
        return 4095
    if 0 < high <= 255:
        raise _too_dark(name)
    return 65535


def _tiff_bits(image: Image.Image) -> int:
    return max(getattr(image, "tag_v2", {}).get(Tag.BitsPerSample, [0]))


def _too_dark(name: str) -> InputError:
    return InputError(f"{name} has 16-bit pixels but none above 255, so it would be read as black: save it with 8 bits")
