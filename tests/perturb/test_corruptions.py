import colorsys

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from edgeproof.perturb.corruptions import CORRUPTIONS, corrupt


def corrupted(image, name, severity, seed=0):
    return corrupt(image, name, severity, np.random.default_rng(seed))


@pytest.fixture
def photo():
    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(32, 32, 3)), (1.5, 1.5, 0))
    return np.uint8((120 + 250 * smooth).clip(0, 255))


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 3), (28, 28, 1), (32, 32, 3), (47, 131, 3), (100, 64, 1)])
def test_any_size_grey_or_colour_and_the_seed_repeats_it(name, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    for source, severity in [(image, 1), (image, 5), (0 * image, 3)]:
        with np.errstate(divide="raise", invalid="raise"):
            first, second = (corrupted(source, name, severity) for _ in range(2))
        assert (first.shape, first.dtype) == (shape, np.uint8)
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", sorted(set(CORRUPTIONS) - {"elastic_transform"}))
def test_severity_5_does_more_harm_than_severity_1(photo, name):
    mild, harsh = (
        np.mean([np.abs(corrupted(photo, name, s, seed) - photo.astype(int)) for seed in range(8)]) for s in (1, 5)
    )
    assert 0 < mild < harsh < 80


def test_the_noises_have_their_published_strengths():
    grey = np.full((200, 200, 3), 128, np.uint8)
    assert corrupted(grey, "gaussian_noise", 3).std() / 255 == pytest.approx(0.08, rel=0.02)
    assert corrupted(grey, "shot_noise", 5).std() / 255 == pytest.approx((0.5 / 50) ** 0.5, rel=0.02)
    salted = corrupted(grey, "impulse_noise", 4)
    assert [(salted == value).mean() for value in (0, 128, 255)] == pytest.approx([0.025, 0.95, 0.025], abs=0.002)


def test_brightness_is_added_to_hsvs_value(photo):
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in photo.reshape(-1, 3) / 255]
    expected = [colorsys.hsv_to_rgb(h, s, min(1, v + 0.3)) for h, s, v in hsv]
    assert np.abs(corrupted(photo, "brightness", 5).reshape(-1, 3) - 255 * np.array(expected)).max() < 1


def test_contrast_shrinks_about_each_channels_mean(photo):
    found = corrupted(photo, "contrast", 2)
    assert found.std(axis=(0, 1)) == pytest.approx(photo.std(axis=(0, 1)) / 2, rel=0.01)
    assert found.mean(axis=(0, 1)) == pytest.approx(photo.mean(axis=(0, 1)), abs=1)


def test_defocus_at_radius_1_5_is_a_3x3_mean_with_mirrored_borders(photo):
    expected = ndimage.uniform_filter(photo.astype(float), (3, 3, 0), mode="mirror")
    assert np.abs(corrupted(photo, "defocus_blur", 5) - expected).max() < 1.001


def test_zoom_blur_is_the_mean_of_pillows_centre_zooms(photo):
    boxes = [(16 - 16 / zoom,) * 2 + (16 + 16 / zoom,) * 2 for zoom in [1, *(1 + np.arange(26) / 100)]]
    expected = np.mean([Image.fromarray(photo).resize((32, 32), Image.BILINEAR, box) for box in boxes], axis=0)
    assert np.abs(corrupted(photo, "zoom_blur", 5) - expected).max() < 2


def test_motion_smears_to_one_side_and_further_on_a_larger_image():
    def smear(side):
        edge = np.zeros((side, side, 1), np.uint8)
        edge[:, side // 2 :] = 255
        row = corrupted(edge, "motion_blur", 5)[side // 2, :, 0]
        assert (row[side // 2 :] == 255).all()
        return np.sum(row[: side // 2] > 25)

    assert smear(128) == pytest.approx(4 * smear(32), abs=4)
    assert smear(32) >= 2


def test_the_elastic_affine_map_keeps_lines_straight_and_moves_pixels_a_little():
    ramp = np.uint8(np.tile(8 * np.arange(32), (32, 1)))[..., None]
    inner = corrupted(ramp, "elastic_transform", 1)[8:24, 8:24, 0].astype(int)
    assert np.abs(np.diff(inner, 2, axis=1)).max() <= 1
    assert 0 < np.abs(inner - ramp[8:24, 8:24, 0]).mean() / 8 < 2.56
