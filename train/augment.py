"""Each paper's augmentation, applied to a whole batch on its device."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..perturb import gaussian_noise

_GREY_SIGMAS = (50, 75, 100)
_COLOUR_SIGMAS = (15, 25, 35)

# Pixels cannot show that a mirror is harmless, so it is kept for data that is known by its count of classes and a few
# of their names, in whatever format it comes.
_SAME_IN_A_MIRROR = (
    (10, {"airplane", "bird", "cat", "deer", "dog", "horse", "ship", "truck"}),  # CIFAR-10 and STL-10
    (100, {"aquarium_fish", "lawn_mower", "maple_tree", "pickup_truck", "sweet_pepper"}),  # CIFAR-100
    (10, {"trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag"}),  # Fashion-MNIST
)


def suits_a_mirror(classes: Sequence[str]) -> bool:
    names = {name.lower() for name in classes}
    return any(len(classes) == count and known <= names for count, known in _SAME_IN_A_MIRROR)


def add_noise(images: Tensor, generator: torch.Generator) -> Tensor:
    """Apply APODE's augmentation: half of the images get Gaussian noise, at one of three strengths."""
    sigmas = torch.tensor(_GREY_SIGMAS if images.shape[1] == 1 else _COLOUR_SIGMAS, device=images.device) / 255
    choice, coin = torch.rand(2, len(images), 1, 1, 1, generator=generator, device=images.device)
    return gaussian_noise(images, sigmas[(choice * len(sigmas)).long()] * (coin < 0.5), generator=generator)


def crop_flip_rotate(
    images: Tensor, generator: torch.Generator, *, shift: float = 1 / 8, degrees: float = 15, mirrors: bool = True
) -> Tensor:
    """Apply DCC-ECNN's augmentation: a shift by a share of each side, a mirror, and a turn, in one resampling."""
    count, _, height, width = images.shape
    turn, mirror, across, down = 2 * torch.rand(4, count, generator=generator, device=images.device) - 1
    angle, flip = turn * math.radians(degrees), torch.where((mirror < 0) & mirrors, -1.0, 1.0)
    cos, sin = angle.cos(), angle.sin()
    # The grid runs from -1 to 1 on both axes, hence the aspect ratio and the doubled shift.
    top = [flip * cos, -sin * height / width, 2 * shift * across]
    bottom = [flip * sin * width / height, cos, 2 * shift * down]
    matrices = torch.stack(top + bottom, dim=1).view(count, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    # Nearest-neighbour, because interpolation would train on images blurrier than those served.
    return functional.grid_sample(images, grid, mode="nearest", align_corners=False)


AUGMENTATIONS = {
    "noise": add_noise,
    "crop-flip-rotate": crop_flip_rotate,
    "crop-rotate": partial(crop_flip_rotate, mirrors=False),
    "crop-flip": partial(crop_flip_rotate, shift=1 / 16, degrees=0),
}
