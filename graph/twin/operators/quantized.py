"""Quantizing and dequantizing, with straight-through gradients."""

from typing import Any

import torch
from onnx_ir import DataType
from torch import Tensor
from torch.nn import functional

from .arguments import Operator, straight_through
from .layers import conv

_LIMITS = {
    **{DataType[f"INT{bits}"]: (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (4, 8, 16)},
    **{DataType[f"UINT{bits}"]: (0, 2**bits - 1) for bits in (4, 8, 16)},
}


def _along(values: Tensor | None, axis: int, x: Tensor, block_size: int = 0) -> Tensor | int:
    """One value, one for each index of `axis`, or one for each block of it, shaped to broadcast over `x`."""
    if values is None:
        return 0
    if block_size:
        return values.float().repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return (
        values.float().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.numel() > 1 else values.float().sum()
    )


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    last_type: DataType | None = None,
) -> Tensor:
    if (kind := output_dtype or (last_type if zero is not None else None) or DataType.UINT8) not in _LIMITS:
        raise NotImplementedError("an output type other than integers of 4, 8 or 16 bits")
    steps = x / _along(scale, axis, x, block_size)
    return (straight_through(steps.round(), steps) + _along(zero, axis, x, block_size)).clamp(*_LIMITS[DataType(kind)])


def in_steps(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0) -> Tensor:
    """Return what `quantize` would give if it neither rounded nor clipped."""
    return x / _along(scale, axis, x, block_size) + _along(zero, axis, x, block_size)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0) -> Tensor:
    return (x.float() - _along(zero, axis, x, block_size)) * _along(scale, axis, x, block_size)


def round_trip(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Apply QuantizeLinear and then DequantizeLinear with one scale, in a third of the passes over memory."""
    limits, step = torch.iinfo(zero.dtype), float(scale)
    # A little past the grid's ends, so that a value right on one, such as a black pixel, keeps its gradient.
    low, high = limits.min - int(zero) - 0.4, limits.max - int(zero) + 0.4
    clipped = functional.hardtanh(x, low * step, high * step)
    clipped.detach().div_(step).round_().mul_(step)  # Out of autograd's sight, and so straight-through.
    return clipped


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = (-low / scale).round().clamp(0, 255).to(torch.uint8)
    return quantize(x, scale, zero), scale, zero


def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return conv(x.float() - _along(x_zero, 1, x), weight.float() - _along(weight_zero, 0, weight), **attributes)


def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (a.float() - _along(a_zero, -2, a)) @ (b.float() - _along(b_zero, -1, b))


OPERATORS: dict[str, Operator] = {
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "MatMulInteger": matmul_integer,
    "QuantizeLinear": quantize,
}
