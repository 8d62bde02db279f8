"""Convolutions, pools, norms and matrix products."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .arguments import Operator
from .stem import Stem, is_a_stem

_Padding = list[tuple[int, int]]


def _padding(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int], auto_pad: str, ceil_mode: int = 0
) -> tuple[_Padding, list[int]]:
    """The padding before and after each spatial axis, and how far `ceil_mode` lets the last window overhang it."""
    padding, overhang = [], []
    for axis, (size, width, stride) in enumerate(zip(x.shape[2:], kernel, strides, strict=True)):
        before, after = pads[axis :: len(kernel)] if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max(0, (math.ceil(size / stride) - 1) * stride + width - size)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        extra = -(size + before + after - width) % stride * ceil_mode
        padding.append((before, after))
        overhang.append(extra if after + extra < width else 0)  # No window may start in the padding.
    return padding, overhang


def _padded(x: Tensor, padding: _Padding, value: float = 0) -> Tensor:
    amounts = [amount for pair in reversed(padding) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    group: int = 1,
    auto_pad: str = "NOTSET",
) -> Tensor:
    ones = [1] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    spans = [(width - 1) * dilation + 1 for width, dilation in zip(weight.shape[2:], dilations, strict=True)]
    padding, _ = _padding(x, spans, strides, pads, auto_pad)
    even = [min(pair) for pair in padding]
    x = _padded(x, [(before - both, after - both) for (before, after), both in zip(padding, even, strict=True)])
    if is_a_stem(x, (weight, bias), strides, max(*dilations, group) == 1):
        return Stem.apply(x, weight, bias, list(strides), even)
    return getattr(functional, f"conv{len(ones)}d")(x, weight, bias, strides, even, dilations, group)


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor:
    ones = [1] * len(kernel_shape)
    strides, dilations = strides or ones, dilations or ones
    spans = [(width - 1) * dilation + 1 for width, dilation in zip(kernel_shape, dilations, strict=True)]
    padding, overhang = _padding(x, spans, strides, pads, auto_pad, ceil_mode)
    x = _padded(
        x, [(before, after + extra) for (before, after), extra in zip(padding, overhang, strict=True)], -math.inf
    )
    return getattr(functional, f"max_pool{len(ones)}d")(x, kernel_shape, strides, 0, dilations)


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    strides, pool = strides or [1] * len(kernel_shape), getattr(functional, f"avg_pool{len(kernel_shape)}d")
    padding, overhang = _padding(x, kernel_shape, strides, pads, auto_pad, ceil_mode)
    if not any(map(any, [*padding, overhang])):
        return pool(x, kernel_shape, strides)

    def pooled(values: Tensor, fill: float) -> Tensor:
        return pool(_padded(_padded(values, padding, fill), [(0, extra) for extra in overhang]), kernel_shape, strides)

    return pooled(x, 0) / pooled(torch.ones(1, 1, *x.shape[2:], device=x.device), count_include_pad)


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise NotImplementedError("statistics that are not fixed for each channel")
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    repeats = x.shape[1] // len(scale)  # Before opset 21, there was one scale for each group.
    return functional.group_norm(
        x, num_groups, scale.repeat_interleave(repeats), bias.repeat_interleave(repeats), epsilon
    )


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    return functional.layer_norm(x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), epsilon)


def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0.0,
) -> Tensor:
    if query.ndim != 4 or softcap:
        raise NotImplementedError("joined heads or a soft cap")
    return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=bool(is_causal), scale=scale)


def dropout(x: Tensor, ratio: Tensor | float = 0.5, training_mode: Tensor | None = None, *, seed: int = 0) -> Tensor:
    if training_mode is not None and training_mode.any():
        raise NotImplementedError("random dropout")
    return x


OPERATORS: dict[str, Operator] = {
    "Attention": attention,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Conv": conv,
    "Dropout": dropout,
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GroupNormalization": group_norm,
    # The same as torch's instance_norm, which is several times slower on a CPU.
    "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: functional.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LayerNormalization": layer_norm,
    "LpNormalization": lambda x, *, axis=-1, p=2: functional.normalize(x, p, axis),
    "LRN": lambda x, *, size, alpha=1e-4, beta=0.75, bias=1.0: functional.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "MatMul": lambda a, b: a @ b,
    "MaxPool": max_pool,
    "RMSNormalization": rms_norm,
}
