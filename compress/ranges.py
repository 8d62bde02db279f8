"""The grid of each rounded tensor, chosen by what its rounding and its clipping do to the logits."""

from collections.abc import Sequence

import numpy as np

from .statistics import Channels, Floats

Grid = tuple[np.float32, np.integer]
"""A scale and a zero point."""

SMALLEST_RANGE = 1e-6
"""Keeps the scale of a dead channel or tensor positive."""

_SHARES = np.geomspace(4, 1 / 4, 65, dtype=np.float32)
"""The ends to try, as shares of the furthest value seen."""
_CLIPPED_TOGETHER = 4
"""An extreme value has neighbours that are clipped with it, and their errors add up, since they have one sign."""
_CROWDING = 5
"""Their number grows with this power of how far the extreme is past the end."""
_SURPRISES = 0.25
"""The weight of the values that are guessed for images that were not seen, beside that of a seen one."""
_FURTHEST_SURPRISE = 4


def choose_grid(tensors: Sequence[Channels], *, signed: bool, clipped: bool) -> Grid:
    """Choose one grid for all `tensors`. It is symmetric if `signed`, and holds every value seen unless `clipped`."""
    limits = np.outer(_extent(tensors, signed=signed), _SHARES if clipped else _SHARES[_SHARES >= 1])
    below, above = (
        sum(_clipping(t.extremes[side], t.responses[side], limits[side]) for t in tensors) for side in (0, 1)
    )
    errors = np.add.outer(below, above) + _noise(tensors, np.add.outer(*limits))
    if signed:
        return np.float32(max(limits[0, errors.diagonal().argmin()], SMALLEST_RANGE) / 127), np.int8(0)
    first, second = np.unravel_index(errors.argmin(), errors.shape)
    scale = np.float32(max(limits[0, first] + limits[1, second], SMALLEST_RANGE) / 255)
    return scale, np.uint8(round(limits[0, first] / scale))


def rounding_error(tensor: Channels, *, signed: bool) -> float:
    """Return the squared error that rounding the tensor, with no clipping, is likely to add to a logit."""
    return float(_noise([tensor], _extent([tensor], signed=signed).sum()))


def _extent(tensors: Sequence[Channels], *, signed: bool) -> Floats:
    extent = np.max([tensor.extremes.max(axis=(1, 2)) for tensor in tensors], axis=0)
    return extent.max().repeat(2) if signed else extent


def _noise(tensors: Sequence[Channels], span: Floats) -> Floats:
    return sum(tensor.sensitivity.sum() for tensor in tensors) * (span / 255) ** 2 / 12


def _clipping(extremes: Floats, responses: Floats, limits: Floats) -> Floats:
    """The squared error in a logit from clipping one side of a tensor at each of these limits."""
    order = extremes.argsort(axis=0)[-2:]
    second, first = np.take_along_axis(extremes, order, axis=0)
    response = np.take_along_axis(responses, order, axis=0)[1]
    # An image that was not seen is taken to pass each channel's record by as much as that passed the runner-up.
    surprises = first * first / np.maximum(second, first / _FURTHEST_SURPRISE).clip(1e-20)
    seen, limits = extremes[extremes > limits[-1]], limits[:, None]
    together = np.minimum(seen / limits.clip(1e-20), _FURTHEST_SURPRISE) ** _CROWDING
    errors = (np.maximum(seen - limits, 0) ** 2 * together) @ responses[extremes > limits[-1]]
    return _CLIPPED_TOGETHER * errors + _SURPRISES * np.maximum(surprises - limits, 0) ** 2 @ response
