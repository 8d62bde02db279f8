"""Random patches for a search that only queries the model. None depends on its answers, so all are drawn at once."""

from typing import NamedTuple

import torch
from pyautoattack.square import SquareAttack
from torch import Tensor
from torch.nn import functional

from .rounding import mean_size
from .threat import Threat

_AT_THE_EDGE = 0.7
"""The share of patches that go to the edge of the ball. The worst rounding of a value may well lie inside it."""
FULL_SQUARE = 5000
"""The queries of AutoAttack's Square. A shorter run goes through the whole schedule of sizes in its own time."""


class DrawnPatches(NamedTuple):
    """A patch sets a square of an example to the image's own pixels, plus a shift for each channel."""

    squares: Tensor
    """Tops, lefts and sides, laid out (query, image or 1 for all, 3). A square may reach over the border."""
    shifts: Tensor
    """Laid out (query, image or 1 for all, channel)."""


def rounding_patches(slopes: Tensor, threat: Threat, *, queries: int, generator: torch.Generator) -> DrawnPatches:
    """Draw small patches, most of them where `slopes` are steep.

    A small patch changes the rounding only near it, so the gains of many add up.
    """
    count, channels, height, width = slopes.shape
    steepness = functional.avg_pool2d(slopes.abs().mean(dim=1, keepdim=True) / mean_size(slopes), 5, 1, 2)
    chances = (steepness.flatten(1) + 0.25).cumsum(dim=1)
    draws = torch.rand(3 + channels, count, queries, generator=generator)
    centres = torch.searchsorted(chances / chances[:, -1:], draws[0])
    sides = (1 + max(4, min(height, width) // 16) * draws[1] ** 2).long()
    squares = torch.stack([centres // width - sides // 2, centres % width - sides // 2, sides])
    shares = torch.where(draws[2] < _AT_THE_EDGE, draws[3:].round(), draws[3:])
    # In L2, the edge is taken to be twice a pixel's even share of eps.
    edge = threat.radius * (1 if threat.norm == "linf" else 2 * slopes[0].numel() ** -0.5)
    return DrawnPatches(squares.permute(2, 1, 0).short(), edge * (2 * shares.permute(2, 1, 0) - 1))


def square_patches(
    images: Tensor, threat: Threat, *, queries: int, generator: torch.Generator
) -> tuple[Tensor, DrawnPatches]:
    """Draw the striped start and the shrinking patches of the L-infinity Square attack (Andriushchenko et al. 2020)."""
    count, channels, height, width = images.shape

    def signs(*shape: int) -> Tensor:
        return threat.radius * (2 * torch.randint(2, shape, generator=generator) - 1)

    schedule = SquareAttack(None, eps=threat.radius, n_queries=queries, resc_schedule=queries < FULL_SQUARE)
    areas = height * width * torch.tensor([schedule.p_selection(query) for query in range(queries)])
    sides = areas.sqrt().round().clamp(1, min(height, width))
    corners = (torch.rand(2, queries, generator=generator) * (torch.tensor([[height], [width]]) - sides + 1)).floor()
    patches = DrawnPatches(torch.stack([*corners, sides], dim=1)[:, None].short(), signs(queries, 1, channels))
    return threat.admit(images + signs(count, channels, 1, width), images), patches
