"""A strided convolution of the pixels, with a faster gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_VALUES = 2**14
"""Below this, the extra calls cost more than they save."""


def is_a_stem(x: Tensor, constants: Sequence[Tensor | None], strides: Sequence[int], plain: bool) -> bool:
    """Return whether `Stem` suits this convolution. `plain` says that it has neither groups nor dilation."""
    fixed = not any(each is not None and each.requires_grad for each in constants)
    pixels = x.requires_grad and x.is_cpu and x.ndim == 4 and x.shape[1] <= 3 and x.numel() >= _FEWEST_VALUES
    return plain and fixed and pixels and min(strides) > 1


class Stem(torch.autograd.Function):
    """A strided convolution whose gradient counts the pixels of one stride as channels.

    A gradient of as few channels as an image has would leave most vector lanes idle.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, strides: list[int], padding: list[int]) -> Tensor:
        return functional.conv2d(x, weight, bias, strides, padding)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.weight, _, ctx.strides, ctx.padding = inputs
        ctx.size, ctx.dtype = x.shape[2:], x.dtype

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (down, across), (top, left), (height, width) = gradients, ctx.strides, ctx.padding, ctx.size
        kernel = functional.pad(ctx.weight, (0, -ctx.weight.shape[3] % across, 0, -ctx.weight.shape[2] % down))
        kernel = kernel.unflatten(3, (-1, across)).unflatten(2, (-1, down)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
        blocks = functional.conv_transpose2d(gradient, kernel.to(gradient.dtype)).unflatten(1, (-1, down, across))
        rows, columns = blocks.shape[-2:]
        size = max(rows * down, top + height), max(columns * across, left + width)
        padded = blocks.new_zeros(*blocks.shape[:2], *size, dtype=ctx.dtype)
        for row in range(down):
            for column in range(across):
                padded[..., row : rows * down : down, column : columns * across : across] = blocks[:, :, row, column]
        return padded[..., top : top + height, left : left + width], None, None, None, None
