"""What the operators share."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

Operator = Callable[..., Tensor | tuple[Tensor, ...]]
Ints = Tensor | Sequence[int]
"""Older opsets give as an attribute what newer ones give as an input."""


def ints(values: Ints | None) -> list[int]:
    if values is None:
        return []
    return [int(value) for value in (values.flatten().tolist() if isinstance(values, Tensor) else values)]


def constant(tensor: TensorProto) -> Tensor:
    array = numpy_helper.to_array(tensor)
    if array.dtype.kind not in "biuf" or array.dtype.name not in np.sctypeDict:
        raise NotImplementedError(f"values of type {TensorProto.DataType.Name(tensor.data_type)}")
    return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else array.dtype))


def straight_through(value: Tensor, x: Tensor) -> Tensor:
    """`value`, with the gradient that `x` would have. Rounding's true one is zero, which would hide every attack."""
    return value.detach() + (x - x.detach()) if torch.is_grad_enabled() else value
