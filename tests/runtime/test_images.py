"""An image is read as a viewer shows it, or refused by name."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from edgeproof.runtime import InputError, InputShape
from edgeproof.runtime.images import batches, read_fitted, stored_shape

BUNDLE = Path(__file__).parent.parent / "formats/v1/bundle"
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
D50 = (0.9642, 1, 0.8249)
DISPLAY_P3 = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)


def seen(image, channels=3, height=16, width=16):
    batch = next(batches(image, InputShape(channels=channels, height=height, width=width), 1))
    return np.rint(255 * batch[0].transpose(1, 2, 0)).astype(int).squeeze()


def fixed(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(65536 * number) for number in numbers))


def profile(curve, primaries=None):
    """A display's ICC profile: grey, unless it has primaries."""
    tone = b"para" + bytes(4) + struct.pack(">2H", 3 * (len(curve) > 1), 0) + fixed(*curve)
    tags = {b"wtpt": b"XYZ " + bytes(4) + fixed(*D50)} | ({} if primaries else {b"kTRC": tone})
    for letter, primary in zip((b"r", b"g", b"b"), primaries or (), strict=False):
        tags |= {letter + b"XYZ": b"XYZ " + bytes(4) + fixed(*primary), letter + b"TRC": tone}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table, body = table + name + struct.pack(">2I", start + len(body), len(content)), body + content
    header = struct.pack(">3I", start + len(body), 0, 4 << 24) + b"mntr" + (b"RGB " if primaries else b"GRAY") + b"XYZ "
    return ((header.ljust(36, b"\0") + b"acsp").ljust(68, b"\0") + fixed(*D50)).ljust(128, b"\0") + table + body


@pytest.mark.parametrize("name", ["photo.HEIC", "photo.avif"])
def test_a_phones_photo_is_read_upright(tmp_path, name):
    upright = np.zeros((64, 96, 3), np.uint8)
    upright[:32, :48] = 200, 100, 50
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(upright).rotate(90, expand=True).save(tmp_path / name, exif=exif.tobytes(), quality=95)
    assert np.abs(seen(tmp_path / name, 3, 64, 96) - upright).mean() < 2


def test_predict_reads_a_folders_photos_and_names_what_it_skips(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.heic", "b.avif", "c.jp2", "d.tga"):
        Image.fromarray(RAMP).save(tmp_path / "in" / name)
    (tmp_path / "in/labels.csv").touch()
    code, out, err = cli("predict", BUNDLE, "in", "--json")
    assert (code, [row["file"] for row in json.loads(out)]) == (0, ["in/a.heic", "in/b.avif"])
    assert "2 files were skipped" in err and "in/c.jp2, in/d.tga." in err
    for name in ("a.heic", "b.avif"):
        (tmp_path / "in" / name).unlink()
    code, _, err = cli("predict", BUNDLE, "in")
    assert (code, "in/c.jp2" in err) == (2, True)


@pytest.mark.parametrize("channels", [1, 3])
def test_black_ink_on_a_clear_ground_is_laid_over_white_in_every_form(tmp_path, channels):
    array = np.stack([0 * RAMP] * 3 + [RAMP], -1)
    ink, palette = Image.fromarray(array), Image.fromarray(RAMP).convert("P")
    palette.putpalette(bytes(768))
    palette.save(tmp_path / "palette.png", transparency=RAMP.tobytes())
    ink.convert("LA").save(tmp_path / "grey.png")
    for name in ("ink.png", "ink.tiff", "ink.webp"):
        ink.save(tmp_path / name, lossless=True)
    expected = seen(255 - RAMP, channels)
    for form in (*tmp_path.iterdir(), ink, ink.convert("RGBa"), ink.convert("LA").convert("La"), array, array / 255):
        np.testing.assert_array_equal(seen(form, channels), expected, str(form))
    np.testing.assert_array_equal(ink, array)


@pytest.mark.parametrize(
    ("mode", "key"), [("1", 0), ("L", 0), ("RGB", (0, 0, 0)), ("P", 0), ("I;16", 0)], ids=lambda value: str(value)
)
def test_a_transparent_colour_is_white(tmp_path, mode, key):
    image = Image.fromarray(RAMP * np.uint16(257)) if mode == "I;16" else Image.fromarray(RAMP).convert(mode)
    image.save(tmp_path / "opaque.png")
    image.save(tmp_path / "keyed.png", transparency=key)
    opaque = seen(tmp_path / "opaque.png")
    np.testing.assert_array_equal(seen(tmp_path / "keyed.png"), np.where(opaque, opaque, 255))


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tiff", "a.webp", "a.heic", "a.avif"])
def test_display_p3_is_converted_to_srgb(tmp_path, name):
    photo = Image.new("RGB", (16, 16), (234, 51, 35))  # sRGB's pure red, in Display P3.
    photo.save(tmp_path / name, icc_profile=profile(SRGB_CURVE, DISPLAY_P3), quality=100)
    with Image.open(tmp_path / name) as opened:
        for form in (tmp_path / name, opened):
            assert np.abs(seen(form) - (255, 0, 0)).max() <= 8
        assert opened.getpixel((0, 0))[1] > 45


def test_a_grey_profile_is_converted_before_the_image_is_laid_over_white(tmp_path):
    linear = np.stack([np.full_like(RAMP, 55), RAMP], -1)
    Image.fromarray(linear).save(tmp_path / "a.png", icc_profile=profile([1]))
    assert np.abs(seen(tmp_path / "a.png", 1) - (255 - RAMP / 255 * 127)).max() <= 1
    assert stored_shape(tmp_path / "a.png") == (16, 16, 1)


@pytest.mark.parametrize(
    "embedded",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged", profile([1])],
    ids=["srgb", "damaged", "for other channels"],
)
def test_a_profile_with_nothing_to_convert_costs_no_pass_over_the_image(embedded, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", icc_profile=embedded)
    read_fitted(file, shape := InputShape(channels=3, height=16, width=16))
    monkeypatch.delattr(ImageCms.ImageCmsTransform, "apply")
    np.testing.assert_array_equal(read_fitted(file, shape), pixels)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("int32.tiff", RAMP.astype(np.int32)),
        ("uint16.tiff", RAMP * np.uint16(257)),
        ("big-endian.tiff", (RAMP * np.uint16(257)).astype(">u2")),
        ("uint16.pgm", RAMP * np.int32(257)),
        ("float.tiff", RAMP / np.float32(255)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_grey_is_scaled_to_8_bits(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    with Image.open(tmp_path / name) as opened:
        for form in (tmp_path / name, opened):
            np.testing.assert_array_equal(seen(form, 1), RAMP)


def tiff(file, content, *, bits, samples=1, photometric=1, floats=False):
    """A 16x16 TIFF of a kind that Pillow does not write."""
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: photometric, 273: 8, 277: samples, 278: 16, 279: len(content)}
    tags[339] = 3 if floats else 1
    entries = b"".join(struct.pack("<2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    file.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(content)) + content + bytes([10, 0]) + entries + bytes(4))
    return file


def test_a_tiffs_own_depth_and_polarity_are_followed(tmp_path):
    twelve = np.unpackbits(np.rint(RAMP / 255 * 4095).astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]
    np.testing.assert_array_equal(seen(tiff(tmp_path / "a.tif", np.packbits(twelve).tobytes(), bits=12), 1), RAMP)
    negative = tiff(tmp_path / "b.tif", (RAMP * np.uint16(257)).tobytes(), bits=16, photometric=0)
    np.testing.assert_array_equal(seen(negative, 1), 255 - RAMP)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (RAMP.astype(np.float32), "float pixels from 0 to 255"),
        (np.full((16, 16), np.nan, np.float32), "NaN"),
        (RAMP * np.int32(4), "32-bit pixels from 0 to 1020"),
        (RAMP - np.int32(100), "signed or 32-bit pixels from -100"),
        (RAMP.astype(np.uint16), "none above 255"),
        (RAMP.astype(np.uint16)[..., None].repeat(3, -1), "none above 255"),
        (RAMP.astype(np.float32)[..., None].repeat(3, -1), "float or 32-bit pixels must be grey"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiff_whose_white_is_unclear_is_refused_by_name(tmp_path, values, cause):
    if values.ndim == 2:
        Image.fromarray(values).save(tmp_path / "scan.tif")
    else:
        kind = {"bits": 8 * values.itemsize, "floats": values.dtype.kind == "f"}
        tiff(tmp_path / "scan.tif", values.tobytes(), samples=3, photometric=2, **kind)
    with pytest.raises(InputError, match=rf"scan\.tif .*{cause}"):
        stored_shape(tmp_path / "scan.tif")
