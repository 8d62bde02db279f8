"""Operators that move values about, and those that compute shapes."""

import math
from collections.abc import Sequence

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from .arguments import Ints, Operator, constant, ints


def literal(
    *,
    value: TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    if value is not None:
        return constant(value)
    if value_int is None and value_ints is None:
        return torch.tensor(value_floats if value_float is None else value_float)
    return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)


def constant_of_shape(shape: Tensor, *, value: TensorProto | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else constant(value).reshape(())).expand(ints(shape))


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(ints(axes))) for axis in ints(axes)):
        x = x.unsqueeze(axis)
    return x


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def split(
    x: Tensor, split: Ints | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    return x.split(ints(split) or math.ceil(x.shape[axis] / outputs), axis)


def sliced(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    count = len(ints(starts))
    bounds = zip(ints(starts), ints(ends), ints(steps) or [1] * count, strict=True)
    for axis, bound in zip(ints(axes) or range(count), bounds, strict=True):
        kept = range(x.shape[axis])[slice(*bound)]
        index = slice(kept.start, kept.stop, kept.step) if kept.step > 0 else torch.tensor(kept, dtype=torch.int64)
        x = x[(slice(None),) * (axis % x.ndim) + (index,)]
    return x


def pad(
    x: Tensor, pads: Ints, value: Tensor | float | None = None, axes: Ints | None = None, *, mode: bytes = b"constant"
) -> Tensor:
    amounts, chosen = ints(pads), ints(axes) or range(x.ndim)
    by_axis = {axis % x.ndim: amounts[place :: len(chosen)] for place, axis in enumerate(chosen)}
    flat = [amount for axis in reversed(range(x.ndim)) for amount in by_axis.get(axis, (0, 0))]
    if mode == b"constant":
        return functional.pad(x, flat, value=0 if value is None else float(value))
    if any(flat[-4:]):
        raise NotImplementedError(f"{mode.decode()} padding of the first two axes")
    return functional.pad(x, flat[:-4], {b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}[mode])


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    opset: int,
    mode: bytes = b"nearest",
    coordinate_transformation_mode: bytes = b"half_pixel",
    nearest_mode: bytes = b"round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    keep_aspect_ratio_policy: bytes = b"stretch",
) -> Tensor:
    if opset < 11 or mode == b"cubic" or antialias or keep_aspect_ratio_policy != b"stretch":
        raise NotImplementedError("a method other than plain nearest or linear, from opset 11")
    factors = [] if scales is None else scales.tolist()
    for axis, old in enumerate(x.shape):
        new = int(old * factors[axis]) if factors else ints(sizes)[axis]
        factor, places = factors[axis] if factors else new / old, torch.arange(new, dtype=torch.float32)
        if factor == 1:
            continue
        source = {
            b"half_pixel": (places + 0.5) / factor - 0.5,
            b"pytorch_half_pixel": ((places + 0.5) / factor - 0.5) * (new > 1),
            b"align_corners": places * (old - 1) / max(1, new - 1),
            b"asymmetric": places / factor,
        }[coordinate_transformation_mode].clamp(0, old - 1)
        if mode == b"nearest":
            rounded = {b"floor": source.floor(), b"ceil": source.ceil(), b"round_prefer_ceil": (source + 0.5).floor()}
            x = gather(x, rounded.get(nearest_mode, (source - 0.5).ceil()), axis=axis)
        else:
            share = source.frac().to(x.device).view(-1, *[1] * (x.ndim - 1 - axis))
            x = gather(x, source.floor(), axis=axis).lerp(gather(x, source.ceil(), axis=axis), share)
    return x


def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


OPERATORS: dict[str, Operator] = {
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": literal,
    "ConstantOfShape": constant_of_shape,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, ints(shape))),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": gather,
    "Pad": pad,
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item()),
    "Reshape": reshape,
    "Resize": resize,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": sliced,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": lambda x, axes=None: x.squeeze(ints(axes)) if ints(axes) else x.squeeze(),
    "Tile": lambda x, repeats: x.repeat(ints(repeats)),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": unsqueeze,
}
