"""APODE: a neural ODE that alternates at random between dynamic functions.

    z(1) = z(0) + integral of g(z, t) dt,    g = f1 with probability p, else f2,

with one draw for each Euler step. The paper's relatives of it are configurations of the same class.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from .parts import GroupNormStem, Model, pooled_head
from .solver import Function, Solving, solve

_STEADY_FROM, _STEADY_UNTIL = 0.9, 1.5
_STEADY_AFTER = 0.05
"""The share of the training that passes before TisODE's penalty starts: 5 of its authors' 100 epochs."""


class ApodeConfig(GroupNormStem, Solving):
    name: Literal[
        "apode", "multi-apode", "odenet", "tisode", "tisode-apode", "apode-star", "ode-ensemble", "neural-sde", "cnn"
    ] = "apode"
    probabilities: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(default=(0.5, 0.5), max_length=64)
    """One for each dynamic function. `p` is short for (p, 1 - p)."""
    time_channel: bool = True
    steady_state: float = Field(default=0, ge=0)
    """The weight of TisODE's penalty on a state that is still moving at the end."""
    ensemble: bool = False
    """Whether each function is an ODE block of its own, with their outputs averaged."""
    members: int | None = Field(default=None, ge=1, le=1000)
    """APODE*: only this many paths exist, drawn once."""
    noise: float = Field(default=0, ge=0)
    """Neural SDE: each step adds sqrt(h) times this much Gaussian noise."""
    noise_times_state: bool = False

    @model_validator(mode="before")
    @classmethod
    def _expand_p(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(p := given.get("p"), (int, float)):
            return given
        return {key: value for key, value in given.items() if key != "p"} | {"probabilities": (p, 1 - p)}

    @model_validator(mode="after")
    def _consistent(self) -> "ApodeConfig":
        if abs(sum(self.probabilities) - 1) > 1e-9:
            raise ValueError("the probabilities do not add up to 1")
        if self.noise and (self.solver != "euler" or self.adjoint):
            raise ValueError("noise is added at each Euler step, so it allows no other solver and no adjoint")
        if self.ensemble and (self.members or self.steady_state):
            raise ValueError("an ensemble has no members and no steady-state penalty")
        return self

    @property
    def draws_paths(self) -> bool:
        return len(self.probabilities) > 1 and not self.ensemble


class TimeLayer(nn.Module):
    """A layer that joins a constant time channel, and then applies convolution, GroupNorm and ReLU."""

    def __init__(self, config: ApodeConfig) -> None:
        super().__init__()
        self.timed = config.time_channel
        self.conv = nn.Conv2d(self.timed + config.channels, config.channels, 3, padding=1, bias=self.timed)
        self.norm = nn.GroupNorm(config.groups, config.channels)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        if self.timed:
            z = torch.cat([t.to(z).expand_as(z[:, :1]), z], dim=1)
        return self.norm(self.conv(z)).relu()


class Dynamics(nn.Module):
    """One dynamic function f(t, z)."""

    def __init__(self, config: ApodeConfig) -> None:
        super().__init__()
        self.first = TimeLayer(config)
        self.second = TimeLayer(config)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.second(t, self.first(t, z))


class Apode(Model):
    member_paths: Tensor | None

    def __init__(self, config: ApodeConfig, in_channels: int, classes: int) -> None:
        super().__init__(in_channels)
        self.config = config
        self.stem = config.build_stem(in_channels)
        self.functions = nn.ModuleList(Dynamics(config) for _ in config.probabilities)
        self.head = pooled_head(config.channels, classes)
        self.register_buffer("member_paths", self._draw(config.members, config.steps) if config.members else None)

    def draw_path(self) -> list[int]:
        """Draw the index of each step's function. Paths are drawn in training and at test time alike."""
        if self.member_paths is not None:
            return self.member_paths[torch.randint(len(self.member_paths), ())].tolist()
        return self._draw(self.config.steps).tolist()

    def forward(self, images: Tensor, path: Sequence[int] | None = None) -> Tensor:
        """Return the logits for a batch of [0, 1] images, all on one path: the given one, or a fresh draw."""
        z0, steps = self.stem(self.normalize(images)), self.config.steps
        if self.config.ensemble:
            ends = [self._advance(z0, [index] * steps) for index in range(len(self.functions))]
            return self.head(torch.stack(ends).mean(dim=0))
        path = self.draw_path() if path is None else path
        if len(path) != steps:
            raise ValueError(f"the path has {len(path)} choices for {steps} steps")
        return self.head(self._advance(z0, path))

    def training_pass(self, images: Tensor, targets: Tensor, done: float) -> tuple[Tensor, Tensor]:
        if not self.config.steady_state or done < _STEADY_AFTER:
            return super().training_pass(images, targets, done)
        path, steps = self.draw_path(), self.config.steps
        late = math.floor(_STEADY_FROM * steps + 1e-9)
        z_late = self._advance(self.stem(self.normalize(images)), path[:late])
        z1 = self._advance(z_late, path[late:], late)
        z_beyond = self._advance(z1, self._draw(math.ceil((_STEADY_UNTIL - 1) * steps)).tolist(), steps)
        logits = self.head(z1)
        # f ends in a ReLU, so the sum of h * |f| over those steps is how far the state has moved.
        return logits, functional.cross_entropy(logits, targets) + self.config.steady_state * (z_beyond - z_late).mean()

    def _draw(self, *shape: int) -> Tensor:
        bounds = torch.tensor(self.config.probabilities).cumsum(dim=0)[:-1]
        return (torch.rand(*shape, 1) >= bounds).sum(dim=-1)

    def _advance(self, z: Tensor, path: Sequence[int], first_step: int = 0) -> Tensor:
        config, h = self.config, 1 / self.config.steps
        functions = [partial(self._diffused, f) if config.noise else f for f in self.functions]
        chosen = [functions[index] for index in path]
        return solve(chosen, z, first_step * h, (first_step + len(path)) * h, config, self.functions)

    def _diffused(self, function: Function, t: Tensor, z: Tensor) -> Tensor:
        """Euler multiplies by h, which leaves sqrt(h) on the noise."""
        # At test time one draw serves the batch, as a path does, so that it does not depend on an image's place.
        noise = self.config.noise * math.sqrt(self.config.steps) * torch.randn_like(z if self.training else z[:1])
        return function(t, z) + (noise * z if self.config.noise_times_state else noise)
