"""What an attacker may do to an image."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_LEVELS = 255


@dataclass(frozen=True)
class Threat:
    """A ball around each image, within [0, 1]."""

    eps: float
    norm: Literal["linf", "l2"] = "linf"
    uint8: bool = False
    """Whether examples must lie on the 8-bit grid, as the images then do."""

    @property
    def radius(self) -> float:
        """The part of `eps` that can be used: on the grid, a pixel moves by whole levels."""
        if self.uint8 and self.norm == "linf":
            return math.floor(self.eps * _LEVELS + 1e-4) / _LEVELS
        return self.eps

    def admit(self, proposals: Tensor, images: Tensor) -> Tensor:
        """Turn any `proposals` into examples that this threat allows. A NaN pixel keeps its value in `images`."""
        finite = torch.where(proposals.isnan(), images, proposals).clamp(0, 1)
        return self.snap(self.project(finite, images), images)

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        """Move `points` back into the ball, but not yet onto the grid, where small steps would never add up."""
        if self.norm == "linf":
            return (points - images).clamp_(-self.radius, self.radius).add_(images).clamp_(0, 1)
        change = points - images
        return (images + change * (self.radius / _length(change)).clamp(max=1)).clamp_(0, 1)

    def snap(self, points: Tensor, images: Tensor) -> Tensor:
        """Move `points` from inside the ball onto the grid, if there is one, without leaving the ball."""
        if not self.uint8:
            return points
        if self.norm == "linf":
            return on_grid(points)
        # Plain rounding would erase a change that is spread thinly, or else lengthen it. So round towards the image,
        # and spend the length that this frees on the pixels where a further level follows the change best.
        change = (points - images).flatten(1).double() * _LEVELS
        levels = (change.abs() + 1e-4).floor()
        allowed = (change.square().sum(1) * (1 + 1e-5) + 0.01).clamp(max=(self.radius * _LEVELS) ** 2 + 1e-4)
        cost, fractional = 2 * levels + 1, change.abs() - levels > 1e-4
        order = (fractional * change.abs() / cost).argsort(dim=1, descending=True)
        affordable = cost.gather(1, order).cumsum(dim=1) <= (allowed - levels.square().sum(1))[:, None]
        levels += fractional & torch.zeros_like(affordable).scatter(1, order, affordable)
        return on_grid(images + (change.sign() * levels / _LEVELS).float().view(images.shape))

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the steepest step of length one."""
        gradient = gradient.nan_to_num(0, 1, -1)
        if self.norm == "linf":
            return gradient.sign_()
        gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)  # Or its square underflows.
        return gradient / _length(gradient)

    def random_start(self, images: Tensor, generator: torch.Generator) -> Tensor:
        if self.norm == "linf":
            change = 2 * torch.rand(images.shape, generator=generator) - 1
        else:
            change = self.direction(torch.randn(images.shape, generator=generator))
        return self.project(images + self.radius * change.to(images.device), images)


def on_grid(images: Tensor) -> Tensor:
    return (images * _LEVELS).round() / _LEVELS


def _length(change: Tensor) -> Tensor:
    return torch.linalg.vector_norm(change, dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)
