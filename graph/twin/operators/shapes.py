"""Operators that move values about, and those that compute shapes."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from ....runtime.engines import open_session
from ....runtime.schema import InputShape
from ...build import NewClassifier
from ...files import to_bytes
from .arguments import Ints, Operator, as_tensor, ints


def constant_of_shape(shape: Tensor, *, value: ir.TensorProtocol | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else as_tensor(value).reshape(())).expand(ints(shape))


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
    x: Tensor, pads: Ints, value: Tensor | float | None = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    amounts, chosen = ints(pads), ints(axes) or range(x.ndim)
    by_axis = {axis % x.ndim: amounts[place :: len(chosen)] for place, axis in enumerate(chosen)}
    flat = [amount for axis in reversed(range(x.ndim)) for amount in by_axis.get(axis, (0, 0))]
    if mode == "constant":
        return functional.pad(x, flat, value=0 if value is None else float(value))
    if any(flat[-4:]):
        raise NotImplementedError(f"{mode} padding of the first two axes")
    return functional.pad(x, flat[:-4], {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode])


def resize(
    x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None, **given: Any
) -> Tensor:
    """Resize `x` by a product with one matrix for each axis, as every mode is linear and works on one at a time."""
    stretches = given.pop("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not stretches or given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NotImplementedError("a crop or a kept aspect ratio")
    wanted = ints(sizes) or ([] if scales is None else scales.tolist())
    for axis, amount in zip(given.pop("axes", range(x.ndim)), wanted, strict=True):
        if amount != (x.shape[axis] if ints(sizes) else 1):
            matrix = _resizing(x.shape[axis], amount, tuple(given.items()))
            x = (x.movedim(axis, -1).float() @ matrix.to(x.device)).movedim(-1, axis)
    return x


@lru_cache(maxsize=64, typed=True)
def _resizing(length: int, amount: float, given: tuple[tuple[str, Any], ...]) -> Tensor:
    """What ONNX Runtime makes of an identity matrix. `amount` is a new length, or a factor if it is a float."""
    new = NewClassifier(InputShape(channels=1, height=length, width=length))
    sizes = np.array([1, 1, length, amount]) if isinstance(amount, int) else None
    resized = new.add(
        "Resize",
        new.images,
        None,
        np.array([1, 1, 1, amount], np.float32) if sizes is None else None,
        sizes,
        **dict(given),
    )
    session = open_session(to_bytes(new.finish(new.add("Reshape", resized, np.array([length, -1])), -1)), threads=1)
    return torch.from_numpy(session.run(None, {"images": np.eye(length, dtype=np.float32)[None, None]})[0])


def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


OPERATORS: dict[str, Operator] = {
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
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
