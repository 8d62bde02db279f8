"""A gradient attack on a model's rounding errors, which a smooth gradient does not see. A judge tries every step."""

from collections.abc import Callable
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from .threat import Threat

Judge = Callable[[Tensor, Tensor], Tensor]
"""From examples and their labels to the true class's lead on the real model, which is negative if it is wrong."""
Slope = Callable[[Tensor, Tensor, float], Tensor]
"""From examples, their labels and the sharpness of the dither, to the direction in which that lead falls."""

_MOMENTUM = 0.8
_JUDGED_AT_ONCE = 8
"""The steps that share a call of the judge, which may be far away. No step depends on its answer."""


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

    def advance(rows: Tensor, step: int) -> Tensor:
        size, sharpness = (first * (last / first) ** (step / steps) for first, last in astuple(schedule))
        found = slope(threat.snap(points[rows], images[rows]), labels[rows], sharpness).nan_to_num(0, 0, 0)
        unit = threat.direction(found) if threat.norm == "l2" else found / mean_size(found)
        velocity[rows] = torch.lerp(unit, velocity[rows], _MOMENTUM)
        points[rows] = threat.project(points[rows] + size * threat.radius * velocity[rows], images[rows])
        return threat.snap(points[rows], images[rows])

    for done in range(0, steps, _JUDGED_AT_ONCE):
        if not len(rows := lowest.rows):
            break
        lowest.offer(torch.stack([advance(rows, step) for step in range(done, steps)[:_JUDGED_AT_ONCE]], dim=1))
    return lowest.examples


def mean_size(slopes: Tensor) -> Tensor:
    return slopes.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
