"""A model that comes with its own preparation of images, and how to describe that in a bundle's terms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from ...datasets import Classes
from ...runtime.errors import InputError, reading
from ...runtime.images import fit
from ...runtime.schema import MAX_SIDE, Activation, Cropping, InputShape, Interpolation
from ..preprocessing import Preprocessing

_GREY_LEVELS = 0.5
"""The mean difference that is allowed. Pillow and torchvision round a scaled image a little differently."""


@dataclass(frozen=True)
class Published:
    name: str
    module: nn.Module
    classes: Classes | None
    channels: int
    pipeline: Callable[[Image.Image], NDArray[np.float32]]
    """From an image to the module's input, channels first."""
    sides: Sequence[int]
    """The lengths to which its configuration may mean an image to be scaled."""
    cropping: Cropping
    activation: Activation | None = None

    def described(self, given: Preprocessing) -> tuple[InputShape, Preprocessing]:
        """Read the shape and preprocessing off the pipeline's effect on test images.

        Each family of models spells them in its own way.
        """
        if self.channels not in (1, 3):
            raise InputError(f"{self.name} takes images of {self.channels} channels: only grey and RGB ones can be fed")
        with reading(self.name, "a model whose preprocessing can be run"):
            black, white, red = (self._fed(Image.new("RGB", (64, 64), colour)) for colour in ("black", "white", "red"))
            _, height, width = black.shape
            low, high, reds = (fed[:, height // 2, width // 2] for fed in (black, white, red))
            plain = InputShape(channels=1 if self.channels == 1 else 3, height=height, width=width)
            bgr = bool(np.isclose(reds[0], low[0]) and not np.isclose(reds[-1], low[-1]))

            def seen(image: Image.Image) -> NDArray[Any]:
                return (255 * (self._fed(image).transpose(1, 2, 0) - low) / (high - low))[..., :: -1 if bgr else 1]

            shape = self._scaling(plain, [(image, seen(image)) for image in _test_images(max(height, width))])
        if shape is None and "resize" not in given:
            raise InputError(
                f"{self.name} prepares images in a way that a bundle cannot repeat, such as by padding them: "
                f"to scale the shorter side and crop the centre instead, give --resize and --interpolation"
            )
        own: Preprocessing = {"mean": (-low / (high - low)).tolist(), "std": (1 / (high - low)).tolist(), "bgr": bgr}
        return _at_size(shape or plain, given.get("crop")), own | given

    def _fed(self, image: Image.Image) -> NDArray[np.float64]:
        return np.asarray(self.pipeline(image.convert("L") if self.channels == 1 else image), np.float64)

    def _scaling(self, plain: InputShape, pairs: list[tuple[Image.Image, NDArray[Any]]]) -> InputShape | None:
        sides = sorted({side for side in self.sides if max(plain.height, plain.width) <= side <= MAX_SIDE})
        ways = [(None, True, None), *product(sides, (False, True), [self.cropping])]
        shapes = [
            plain.model_copy(update={"resize": side, "stretch": stretch, "cropping": cropping, "interpolation": method})
            for (side, stretch, cropping), method in product(ways, get_args(Interpolation))
        ]

        def difference(shape: InputShape) -> float:
            return max(np.abs(fit(x, shape) - y).mean() if y.shape == shape.hwc else np.inf for x, y in pairs)

        return best if difference(best := min(shapes, key=difference)) < _GREY_LEVELS else None


def _test_images(side: int) -> Iterator[Image.Image]:
    """Noise, which shows any shift or any other filter: one wide image, and one tall."""
    rng = np.random.default_rng(0)
    for height, width in ((1.3, 1.7), (2.1, 1.4)):
        yield Image.fromarray(rng.integers(0, 256, (int(side * height), int(side * width), 3), np.uint8))


def _at_size(shape: InputShape, crop: int | None) -> InputShape:
    """At another size, it sees the same part of each image."""
    if crop is None:
        return shape
    if not 1 <= crop <= MAX_SIDE // 2:
        raise InputError(f"--crop must be from 1 to {MAX_SIDE // 2}")
    resize = shape.resize and shape.resize * crop // max(shape.height, shape.width)
    return shape.model_copy(update={"height": crop, "width": crop, "resize": resize})
