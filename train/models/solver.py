"""Solving an ODE with torchdiffeq, where each interval of a grid may have a dynamic function of its own."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, cast, get_args

import torch
from pydantic import Field
from torch import Tensor, nn
from torchdiffeq import odeint, odeint_adjoint

from .parts import Architecture

FixedGrid = Literal["euler", "midpoint", "heun3", "rk4"]
Adaptive = Literal["dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun"]
Function = Callable[[Tensor, Tensor], Tensor]


class Solving(Architecture):
    steps: int = Field(default=20, ge=1, le=1000)
    solver: FixedGrid | Adaptive = "euler"
    tolerance: float = Field(default=1e-3, gt=0)
    """Of the adaptive solvers."""
    adjoint: bool = False
    """Whether training takes gradients by solving backwards, in memory that does not grow with the steps."""


def solve(functions: Sequence[Function], z: Tensor, start: float, end: float, how: Solving, owner: nn.Module) -> Tensor:
    """Solve for z(end) from z(start), with one of `functions` per equal interval. `owner` holds their parameters."""
    if not functions:
        return z
    z = z.to(torch.promote_types(z.dtype, torch.float32))  # Small steps would be lost on a bfloat16 state.
    # The grid is spelled out, since one derived from a float step size can gain a step.
    grid = torch.linspace(start, end, len(functions) + 1, dtype=z.dtype, device=z.device)
    switches, adjoint = grid[1:-1].tolist(), how.adjoint and owner.training

    def g(t: Tensor, z: Tensor) -> Tensor:
        return functions[bisect_right(switches, float(t.detach()))](t, z)

    # A solver that asks at the end of an interval, or that runs backwards, must ask from just inside it.
    if how.solver in get_args(Adaptive):
        options = {"jump_t": grid[1:-1]} if len(set(functions)) > 1 else {}
    else:
        options = {
            "grid_constructor": lambda _, __, t: grid if t[0] < t[-1] else grid.flip(0),
            "perturb": adjoint or how.solver != "euler",
        }
    settings = {"method": how.solver, "rtol": how.tolerance, "atol": how.tolerance, "options": options}
    parameters: Iterable[Tensor] = tuple(owner.parameters())
    if adjoint:
        return cast(Tensor, odeint_adjoint(g, z, grid[[0, -1]], adjoint_params=parameters, **settings))[-1]
    return cast(Tensor, odeint(g, z, grid[[0, -1]], **settings))[-1]
