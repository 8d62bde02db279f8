"""APODE: a neural ODE that alternates at random between two dynamic functions.

    z(1) = z(0) + integral of g(z, t) dt,    g = f1 with probability p, else f2,

with one draw for each Euler step.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal, cast

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torchdiffeq import odeint

from ...runtime.schema import Record
from .normalize import Normalize


class ApodeConfig(Record):
    name: Literal["apode"] = "apode"
    channels: int = Field(default=64, ge=1, le=4096)
    groups: int = Field(default=32, ge=1)
    downsamplings: int = Field(default=1, ge=1, le=8)
    steps: int = Field(default=20, ge=1, le=1000)
    p: float = Field(default=0.5, ge=0, le=1)

    @model_validator(mode="after")
    def _whole_groups(self) -> "ApodeConfig":
        if self.channels % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {self.channels} channels")
        return self

    @property
    def probabilities(self) -> tuple[float, ...]:
        return self.p, 1 - self.p

    @property
    def min_side(self) -> int:
        return 2 + 2 * 2**self.downsamplings


class TimeLayer(nn.Module):
    """Join a constant time channel; then convolution, GroupNorm, ReLU."""

    def __init__(self, config: ApodeConfig) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1 + config.channels, config.channels, 3, padding=1)
        self.norm = nn.GroupNorm(config.groups, config.channels)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        time = t.to(z).expand_as(z[:, :1])
        return self.norm(self.conv(torch.cat([time, z], dim=1))).relu()


class Dynamics(nn.Module):
    """One dynamic function f(t, z)."""

    def __init__(self, config: ApodeConfig) -> None:
        super().__init__()
        self.first = TimeLayer(config)
        self.second = TimeLayer(config)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.second(t, self.first(t, z))


class Apode(nn.Module):
    def __init__(self, config: ApodeConfig, in_channels: int, classes: int) -> None:
        super().__init__()
        self.config = config
        width = config.channels
        convs = [nn.Conv2d(in_channels, width, 3)]
        convs += [nn.Conv2d(width, width, 4, stride=2, padding=1) for _ in range(config.downsamplings)]
        self.normalize = Normalize(in_channels)
        self.stem = nn.Sequential(
            *(nn.Sequential(conv, nn.GroupNorm(config.groups, width), nn.ReLU()) for conv in convs)
        )
        self.functions = nn.ModuleList(Dynamics(config) for _ in config.probabilities)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))

    def draw_path(self) -> list[int]:
        """For each step, 0 for f1 or 1 for f2. Drawn in training and at test time alike."""
        return (torch.rand(self.config.steps) >= self.config.p).long().tolist()

    def g(self, path: Sequence[int], t: Tensor, z: Tensor) -> Tensor:
        # Euler asks at the start of a step. Rounding, unlike truncation, survives t = 0.3499999.
        return self.functions[path[round(float(t) * len(path))]](t, z)

    def forward(self, images: Tensor, path: Sequence[int] | None = None) -> Tensor:
        """Logits for a batch of [0, 1] images, all on one path: the given one, or a fresh draw."""
        path = self.draw_path() if path is None else path
        if len(path) != self.config.steps:
            raise ValueError(f"the path has {len(path)} choices for {self.config.steps} steps")
        z0 = self.stem(self.normalize(images))
        # The grid is spelled out, since one derived from a float step size can gain a step.
        grid = torch.linspace(0, 1, len(path) + 1, dtype=z0.dtype, device=z0.device)
        options = {"grid_constructor": lambda *_: grid}
        z = cast(Tensor, odeint(partial(self.g, path), z0, grid[[0, -1]], method="euler", options=options))
        return self.head(z[-1])
