"""Weights as integers. Each one's rounding error is made up for by those after it, and what is left by the bias.

The method is that of GPTQ (Frantar and others, 2022).
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..graph import constant, made_by
from .half import half_scales
from .layers import groups_of, is_depthwise, output_axis
from .ranges import SMALLEST_RANGE
from .statistics import Floats, Patches

LEVELS = 127

_LARGEST_PAIR = 128
"""x86 without VNNI adds the products of two neighbouring inputs in 16 bits, where 255 times this still fits."""
_DAMPING = 0.01
_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True)
class IntegerWeights:
    levels: NDArray[np.int8]
    scales: Floats
    """For each output channel."""
    shift: Floats
    """What the bias needs, for each output to keep its mean."""


def round_weights(
    layer: ir.Node,
    patches: Patches | None,
    factors: Floats | None,
    least: Floats,
    *,
    in_pairs: bool,
    half: bool = False,
) -> IntegerWeights:
    """Round the layer's weights to integers, with no scale below `least`.

    `patches` were measured before the layer's input was divided by `factors`.
    `in_pairs` keeps the sum of two neighbours small enough for any processor. `half` prefers scales that FP16 holds.
    """
    weight = np.moveaxis(np.asarray(constant(layer.inputs[1])), output_axis(layer), 0)
    rows, in_pairs = weight.reshape(len(weight), -1), in_pairs and not is_depthwise(layer)
    scales = np.maximum(np.maximum(np.abs(rows).max(axis=1), np.float32(SMALLEST_RANGE)) / LEVELS, least)
    for first, second in _neighbours(_channels_last(weight), weight.shape[1]) if in_pairs else ():
        scales = np.maximum(scales, np.abs(first + second).max(axis=1, initial=0) / _LARGEST_PAIR)
    scales = half_scales(scales) if half else scales
    exact = rows / scales[:, None]
    mean = torch.zeros(groups_of(layer) * rows.shape[1])
    if patches:
        divisors = torch.ones(1) if factors is None else torch.from_numpy(factors)
        divisors = divisors.repeat_interleave(patches.mean.numel() // len(divisors)).view_as(patches.mean)
        mean, products = patches.mean / divisors, patches.products / divisors[:, None] / divisors[:, :, None]
        if layer.op_type != "MatMul":  # Which has no bias to mend the mean with.
            products -= mean[:, None] * mean[:, :, None]
        levels = _compensated(torch.from_numpy(exact), products, patches.count, groups_of(layer)).numpy()
    else:
        levels = np.rint(exact)
    levels = levels.reshape(weight.shape)
    if in_pairs:
        levels = _within_pairs(levels)
    errors = (exact - levels.reshape(exact.shape)).reshape(groups_of(layer), -1, exact.shape[1])
    shift = scales * (errors @ mean.numpy().reshape(len(errors), -1, 1)).ravel()
    return IntegerWeights(np.moveaxis(levels.astype(np.int8), 0, output_axis(layer)), scales, shift)


def with_safe_pairs(model: ir.Model) -> ir.Model:
    """Clip trained integer weights in place, so that neighbouring pairs stay safe in layers with uint8 inputs."""
    for layer in model.graph:
        x, weight = (made_by(value, "DequantizeLinear") for value in [*layer.inputs, None, None][:2])
        if not (x and weight and (stored := weight.inputs[0]) and layer.op_type in ("Conv", "Gemm", "MatMul")):
            continue
        levels, zero, axis = constant(stored), constant(x.inputs[-1]), output_axis(layer)
        if levels is None or zero is None or zero.dtype != np.uint8 or levels.shape[:2] == (groups_of(layer), 1):
            continue
        safe = _within_pairs(np.moveaxis(levels, axis, 0).astype(np.float32))
        stored.const_value = ir.tensor(np.ascontiguousarray(np.moveaxis(safe, 0, axis), np.int8))
    return model


def _compensated(exact: Tensor, covariance: Tensor, patches: int, groups: int) -> Tensor:
    """Rounds `[output, input]` column by column, in all the blocks of `covariance` at once."""
    size, variances = covariance.shape[-1], covariance.diagonal(dim1=1, dim2=2)
    variances.clamp_(min=0)
    # The fewer the patches, the more of their correlations are chance.
    variances += variances * size / patches + _DAMPING * variances.mean(dim=1, keepdim=True) + 1e-20
    # With covariance = U U' for an upper triangle U, the error of column i goes to a later column j by U_ij / U_jj.
    lower, failed = torch.linalg.cholesky_ex(covariance.flip(1, 2))
    upper = lower.flip(1, 2).where(failed[:, None, None] == 0, torch.eye(size))
    carry = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    columns = exact.view(groups, len(exact) // groups, -1, size).permute(0, 2, 3, 1).flatten(0, 1).contiguous()
    errors = torch.empty_like(columns)
    for start in range(0, size, _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        wanted = columns[:, part].baddbmm(carry[:, part, :start], errors[:, :start])
        for j in range(start, start + wanted.shape[1]):
            column = wanted[:, j - start, None].baddbmm(carry[:, j, None, start:j], errors[:, start:j])
            torch.sub(columns[:, j], column[:, 0].round_().clamp_(-LEVELS, LEVELS), out=errors[:, j])
    levels = (columns - errors).round_()
    return levels.view(groups, -1, size, levels.shape[-1]).permute(0, 3, 1, 2).reshape(exact.shape)


def _channels_last(weight: Floats) -> Floats:
    """Each output's weights in the order in which a CPU's kernels take them."""
    return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)


def _neighbours(rows: Floats, channels: int) -> list[tuple[Floats, Floats]]:
    """Views of the pairs that a kernel may add. With an odd number of channels, engines differ in where one starts."""
    return [(rows[:, start:-1:2], rows[:, start + 1 :: 2]) for start in range(1 + channels % 2)]


def _within_pairs(levels: Floats) -> Floats:
    rows = _channels_last(levels).copy()
    for first, second in _neighbours(rows, levels.shape[1]):
        second -= (first + second) - (first + second).clip(-_LARGEST_PAIR, _LARGEST_PAIR)
    return np.moveaxis(rows.reshape(len(levels), *levels.shape[2:], -1), -1, 1)
