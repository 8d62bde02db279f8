"""Attacks on a model's rounding errors, which a smooth gradient does not see. A judge tries every step."""

from collections.abc import Callable
from dataclasses import astuple, dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .threat import Threat

Judge = Callable[[Tensor, Tensor], Tensor]
"""From examples and their labels to the true class's lead on the real model, which is negative if it is wrong."""
Slope = Callable[[Tensor, Tensor, float], Tensor]
"""From examples, their labels and the sharpness of the dither, to the direction in which that lead falls."""

_MOMENTUM = 0.8
_AT_THE_EDGE = 0.7
"""The share of patches that go to the edge of the ball. The worst rounding of a value may well lie inside it."""
_CALL, _MOST_AT_ONCE = 32, 8
"""Few images each get several proposals at once, to fill a call of this size. Most proposals are turned down anyway."""


@dataclass(frozen=True)
class Descent:
    """A descent's schedule. Each pair is the first and the last of a geometric series. Steps are shares of eps."""

    steps: tuple[float, float]
    sharpness: tuple[float, float]


SCHEDULES = (Descent((0.3, 0.01), (1, 7)), Descent((0.5, 0.025), (2.5, 32)))
"""A fine grid answers to short steps and wide dither, and a coarse one to long steps and narrow dither."""


class _Lowest:
    """Each image's example with the lowest lead so far. An image that is broken leaves `rows`."""

    def __init__(self, judge: Judge, start: Tensor, labels: Tensor) -> None:
        self._judge, self._labels = judge, labels
        self.examples, self._leads = start.clone(), judge(start, labels)
        self.rows = (self._leads >= 0).nonzero()[:, 0]

    def offer(self, proposals: Tensor) -> None:
        """Keep each row's best of `proposals` (row, proposal, ...). Ties count, to cross a rounded score's flats."""
        rows, each = self.rows, proposals.shape[1]
        judged = self._judge(proposals.flatten(0, 1), self._labels[rows].repeat_interleave(each, dim=0))
        leads, best = judged.view(-1, each).min(dim=1)
        if (taken := leads <= self._leads[rows]).any():
            self.examples[rows[taken]], self._leads[rows[taken]] = proposals[taken, best[taken]], leads[taken]
            self.rows = rows[self._leads[rows] >= 0]


def judged_descent(
    judge: Judge,
    slope: Slope,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    *,
    start: Tensor,
    steps: int,
    schedule: Descent,
) -> Tensor:
    """Lower the lead by ever shorter steps with momentum. Pixels move in proportion to slope, so most hardly move."""
    lowest, points, velocity = _Lowest(judge, start, labels), start.clone(), torch.zeros_like(start)
    for step in range(steps):
        if not len(rows := lowest.rows):
            break
        size, sharpness = (first * (last / first) ** (step / steps) for first, last in astuple(schedule))
        found = slope(threat.snap(points[rows], images[rows]), labels[rows], sharpness).nan_to_num(0, 0, 0)
        unit = threat.direction(found) if threat.norm == "l2" else found / _mean_size(found)
        velocity[rows] = torch.lerp(unit, velocity[rows], _MOMENTUM)
        points[rows] = threat.project(points[rows] + size * threat.radius * velocity[rows], images[rows])
        lowest.offer(threat.snap(points[rows], images[rows])[:, None])
    return lowest.examples


def patch_search(
    judge: Judge,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    *,
    start: Tensor,
    slopes: Tensor,
    queries: int,
    generator: torch.Generator,
) -> Tensor:
    """Move a small random patch within the ball, and keep the change unless the lead rises.

    A patch changes the rounding only near it, so its gains add up. Most patches go where `slopes` are steep.
    """
    lowest, (_, channels, height, width) = _Lowest(judge, start, labels), images.shape
    steepness = functional.avg_pool2d(slopes.abs().mean(dim=1, keepdim=True) / _mean_size(slopes), 5, 1, 2)
    chances = (steepness.flatten(1) + 0.25).cumsum(dim=1)
    chances = chances / chances[:, -1:]
    # In L2, the edge is taken to be twice a pixel's even share of eps.
    edge = threat.radius * (1 if threat.norm == "linf" else 2 * images[0].numel() ** -0.5)
    low, high = (threat.admit(images + d, images) if threat.norm == "linf" else images + d for d in (-edge, edge))
    down, across, largest = torch.arange(height)[:, None], torch.arange(width), max(4, min(height, width) // 16)

    while queries > 0 and len(rows := lowest.rows):
        each = max(1, min(_MOST_AT_ONCE, _CALL // len(rows)))
        draws = torch.rand(3 + channels, len(rows), each, generator=generator)
        centres = torch.searchsorted(chances[rows], draws[0])[..., None, None, None]
        sides = (1 + largest * draws[1] ** 2).long()[..., None, None, None]
        top, left = centres // width - sides // 2, centres % width - sides // 2
        inside = ((down >= top) & (down < top + sides)) & ((across >= left) & (across < left + sides))
        shares = torch.where(draws[2] < _AT_THE_EDGE, draws[3:].round(), draws[3:]).permute(1, 2, 0)[..., None, None]
        proposals = torch.where(inside, low[rows, None].lerp(high[rows, None], shares), lowest.examples[rows, None])
        if threat.norm == "l2" or threat.uint8:
            admitted = threat.admit(proposals.flatten(0, 1), images[rows].repeat_interleave(each, dim=0))
            proposals = admitted.view(proposals.shape)
        lowest.offer(proposals)
        queries -= each
    return lowest.examples


def _mean_size(slopes: Tensor) -> Tensor:
    return slopes.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
