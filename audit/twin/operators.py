"""ONNX operators in torch: inputs by position, attributes by keyword.

An attribute that a function does not name is one that it does not implement, and the twin refuses the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

_DTYPES = {TensorProto.FLOAT: torch.float32, TensorProto.FLOAT16: torch.float16}


class _Round(torch.autograd.Function):
    """Rounding with a straight-through gradient. Its true one is zero, which would hide every attack."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """One value, or one for each index of `axis`, shaped to broadcast over `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim else values


def quantize(x: Tensor, scale: Tensor, zero: Tensor, *, axis: int = 1) -> Tensor:
    """The integers come back as floats, so that they can carry a gradient."""
    limits = torch.iinfo(zero.dtype)
    rounded: Any = _Round.apply(x / _along(scale, axis, x))
    return (rounded + _along(zero, axis, x)).clamp(limits.min, limits.max)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor, *, axis: int = 1) -> Tensor:
    return (x.to(scale.dtype) - _along(zero, axis, x)) * _along(scale, axis, x)


def round_trip(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """QuantizeLinear and then DequantizeLinear with one scale, in a third of the passes over memory."""
    limits, step = torch.iinfo(zero.dtype), float(scale)
    # A little past the grid's ends, so that a value right on one, such as a black pixel, keeps its gradient.
    low, high = limits.min - int(zero) - 0.4, limits.max - int(zero) + 0.4
    clipped = functional.hardtanh(x, low * step, high * step)
    clipped.detach().div_(step).round_().mul_(step)  # Out of autograd's sight, and so straight-through.
    return clipped


def _padding(pads: Sequence[int]) -> tuple[int, int]:
    top, left, bottom, right = pads
    if (top, left) != (bottom, right):
        raise NotImplementedError(f"uneven padding {list(pads)}")
    return top, left


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
) -> Tensor:
    return functional.conv2d(x, weight, bias, tuple(strides), _padding(pads), tuple(dilations), group)


def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], strides: Sequence[int] = (1, 1), pads: Sequence[int] = (0,) * 4
) -> Tensor:
    return functional.max_pool2d(x, list(kernel_shape), list(strides), _padding(pads))


def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], strides: Sequence[int] = (1, 1), pads: Sequence[int] = (0,) * 4
) -> Tensor:
    return functional.avg_pool2d(x, list(kernel_shape), list(strides), _padding(pads), count_include_pad=False)


def batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return functional.batch_norm(x, mean, var, scale, bias, eps=epsilon)


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    # The same as torch's instance_norm, which is several times slower on a CPU.
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, transB: int = 0) -> Tensor:
    return functional.linear(a, b if transB else b.T, c)


def reshape(x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices,)]


def cast(x: Tensor, *, to: TensorProto.DataType) -> Tensor:
    if to not in _DTYPES:
        raise NotImplementedError(f"a cast to {TensorProto.DataType.Name(to)}")
    return x.to(_DTYPES[to])


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda a, b: a + b,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Cast": cast,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": conv,
    "DequantizeLinear": dequantize,
    "Div": lambda a, b: a / b,
    "Flatten": lambda x: x.flatten(1),
    "Gather": gather,
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "InstanceNormalization": instance_norm,
    "MatMul": lambda a, b: a @ b,
    "MaxPool": max_pool,
    "Mul": lambda a, b: a * b,
    "QuantizeLinear": quantize,
    "ReduceMean": lambda x, axes, *, keepdims=1: x.mean(axes.tolist(), keepdim=bool(keepdims)),
    "Relu": lambda x: x.relu(),
    "Reshape": reshape,
    "Shape": lambda x: torch.tensor(x.shape),
    "Sqrt": lambda x: x.sqrt(),
    "Sub": lambda a, b: a - b,
    "Transpose": lambda x, *, perm: x.permute(perm),
}
