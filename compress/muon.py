"""Muon (Jordan et al. 2024) for convolutions: momentum, with each update made orthogonal.

Torch's own takes only matrices, and computes in bfloat16, which many CPUs emulate slowly.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
_ITERATIONS = 4
_ADAM_RMS = 0.2
"""Updates are scaled to the size of Adam's (Liu et al. 2025), so that one learning rate serves both."""


class Muon(torch.optim.Optimizer):
    def __init__(self, kernels: Iterable[Tensor], *, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        (group,) = self.param_groups
        for kernel in group["params"]:
            if kernel.grad is None:
                continue
            gradient = kernel.grad.flatten(1)
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(gradient))
            momentum.mul_(_MOMENTUM).add_(gradient)
            update = orthogonalised(gradient.add(momentum, alpha=_MOMENTUM)).reshape(kernel.shape)
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            kernel.sub_(update, alpha=group["lr"] * _ADAM_RMS * math.sqrt(max(gradient.shape)))


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the singular vectors of `matrix`, and with its singular values pushed to about 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = _NEWTON_SCHULZ, matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
