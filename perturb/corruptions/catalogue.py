"""Each corruption's function, and its published constants at severities 1 to 5."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from . import blurs, digital, weather
from .canvas import Image, as_uint8

SEVERITIES = 5

_CATALOGUE: dict[str, dict[str, tuple[Callable[..., Image], Sequence[float | tuple[float, ...]]]]] = {
    "noise": {
        "gaussian_noise": (digital.gaussian_noise, [0.04, 0.06, 0.08, 0.09, 0.10]),
        "shot_noise": (digital.shot_noise, [500, 250, 100, 75, 50]),
        "impulse_noise": (digital.impulse_noise, [0.01, 0.02, 0.03, 0.05, 0.07]),
    },
    "blur": {
        "defocus_blur": (blurs.defocus, [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)]),
        "glass_blur": (blurs.glass, [(0.05, 1), (0.25, 1), (0.4, 1), (0.25, 2), (0.4, 2)]),
        "motion_blur": (blurs.motion, [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)]),
        "zoom_blur": (blurs.zoom, [7, 12, 16, 21, 26]),
    },
    "weather": {
        "snow": (
            weather.snow,
            [
                (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
                (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
                (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
                (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
                (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
            ],
        ),
        "frost": (weather.frost, [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)]),
        "fog": (weather.fog, [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)]),
        "brightness": (weather.brightness, [0.05, 0.1, 0.15, 0.2, 0.3]),
    },
    "digital": {
        "contrast": (digital.contrast, [0.75, 0.5, 0.4, 0.3, 0.15]),
        "elastic_transform": (
            digital.elastic,
            [(0, 0, 2.56), (1.6, 6.4, 2.24), (2.56, 1.92, 1.92), (3.2, 1.28, 1.6), (3.2, 0.96, 0.96)],
        ),
        "pixelate": (digital.pixelate, [0.95, 0.9, 0.85, 0.75, 0.65]),
        "jpeg_compression": (digital.jpeg, [80, 65, 58, 50, 40]),
    },
}
_BY_NAME = {name: entry for group in _CATALOGUE.values() for name, entry in group.items()}

GROUPS = {group: tuple(names) for group, names in _CATALOGUE.items()}
CORRUPTIONS = tuple(_BY_NAME)


def corrupt(image: NDArray[np.uint8], name: str, severity: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Corrupt one uint8 image, laid out HWC with one or three channels, at a severity from 1 to 5."""
    if not 1 <= severity <= SEVERITIES:
        raise ValueError(f"the severity must be from 1 to {SEVERITIES}, not {severity}")
    function, levels = _BY_NAME[name]
    constants = levels[severity - 1]
    result = function(image / 255, rng, *(constants if isinstance(constants, tuple) else (constants,)))
    return as_uint8(result)
