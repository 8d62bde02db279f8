"""What the operators share."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from onnx_ir import TensorProtocol
from torch import Tensor

Operator = Callable[..., Tensor | tuple[Tensor, ...]]
Ints = Tensor | Sequence[int]
"""Older opsets give as an attribute what newer ones give as an input."""


def ints(values: Ints | None) -> list[int]:
    if values is None:
        return []
    return [int(value) for value in (values.flatten().tolist() if isinstance(values, Tensor) else values)]


def as_tensor(tensor: TensorProtocol | None) -> Tensor:
    """Convert an ONNX tensor to a torch tensor. Integers of fewer bits than a byte become bytes."""
    assert tensor is not None
    if (kind := tensor.dtype).is_string() or kind.name.startswith("COMPLEX"):
        raise NotImplementedError(f"values of type {kind.name}")
    held = np.float32 if kind.is_floating_point() else np.int8 if kind.bitwidth < 8 else kind.numpy()
    return torch.from_numpy(tensor.numpy().astype(held))


def straight_through(value: Tensor, x: Tensor) -> Tensor:
    """Return `value` with the gradient of `x`. Rounding's true gradient is zero, which would hide every attack."""
    return value.detach() + (x - x.detach()) if torch.is_grad_enabled() else value
