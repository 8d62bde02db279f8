"""Each paper's augmentation, applied to a whole batch on its device."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..perturb import gaussian_noise

_GREY_SIGMAS = (50, 75, 100)
_COLOUR_SIGMAS = (15, 25, 35)


def add_noise(images: Tensor, generator: torch.Generator) -> Tensor:
    """APODE's: half of the images get Gaussian noise, at one of three strengths."""
    sigmas = torch.tensor(_GREY_SIGMAS if images.shape[1] == 1 else _COLOUR_SIGMAS, device=images.device) / 255
    choice, coin = torch.rand(2, len(images), 1, 1, 1, generator=generator, device=images.device)
    return gaussian_noise(images, sigmas[(choice * len(sigmas)).long()] * (coin < 0.5), generator=generator)


def crop_flip_rotate(
    images: Tensor, generator: torch.Generator, *, shift: float = 1 / 8, degrees: float = 15
) -> Tensor:
    """DCC-ECNN's: a shift by a share of each side, a mirror, and a turn, in one resampling."""
    count, _, height, width = images.shape
    turn, mirror, across, down = 2 * torch.rand(4, count, generator=generator, device=images.device) - 1
    angle, flip = turn * math.radians(degrees), torch.where(mirror < 0, -1.0, 1.0)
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
    "crop-flip": partial(crop_flip_rotate, shift=1 / 16, degrees=0),
}
