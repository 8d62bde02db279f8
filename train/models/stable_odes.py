"""Two baselines that seek robustness in stable dynamics: SODEF (Kang et al. 2021) and SONet (Huang et al. 2022)."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from .apode import ApodeConfig, Dynamics
from .parts import GroupNormStem, Model, pooled_head
from .solver import Adaptive, FixedGrid, Solving, solve

_FEATURES = 64
_SODEF_END = 5


class SodefConfig(GroupNormStem, Solving):
    name: Literal["sodef"] = "sodef"
    solver: FixedGrid | Adaptive = "dopri5"
    freeze_at: float = Field(default=0.7, gt=0, lt=1)
    """The share of the training that goes to the backbone, before it is frozen and the ODE joins in."""


class Sodef(Model):
    """A frozen CNN, an orthogonal map to 64 features, dz/dt = sin(-(Wz + b)) on [0, 5], and a linear head."""

    def __init__(self, config: SodefConfig, in_channels: int, classes: int) -> None:
        super().__init__(in_channels)
        self.config, self.second_stage = config, config.freeze_at
        self.stem = config.build_stem(in_channels)
        self.block = Dynamics(ApodeConfig(channels=config.channels, groups=config.groups, time_channel=False))
        self.basis = nn.Parameter(torch.randn(max(config.channels, _FEATURES), min(config.channels, _FEATURES)))
        self.dynamics = nn.Linear(_FEATURES, _FEATURES)
        self.head = nn.Linear(_FEATURES, classes)
        # The flow starts as the identity, so that the head keeps what it learned before the ODE joined in.
        for parameter in self.dynamics.parameters():
            nn.init.zeros_(parameter)

    def features(self, images: Tensor) -> Tensor:
        z = self.stem(self.normalize(images))
        orthogonal = torch.linalg.qr(self.basis).Q
        pooled = (z + self.block(z.new_zeros(()), z)).mean(dim=(2, 3))
        return pooled @ (orthogonal if len(orthogonal) == self.config.channels else orthogonal.T)

    def f(self, t: Tensor, z: Tensor) -> Tensor:
        return torch.sin(-self.dynamics(z))

    def jacobian(self, z: Tensor) -> Tensor:
        return -torch.cos(self.dynamics(z))[:, :, None] * self.dynamics.weight

    def forward(self, images: Tensor) -> Tensor:
        return self._classify(self.features(images))

    def training_pass(self, images: Tensor, targets: Tensor, done: float) -> tuple[Tensor, Tensor]:
        if done < self.second_stage:
            logits = self.head(self.features(images))
            return logits, functional.cross_entropy(logits, targets)
        with torch.no_grad():
            z = self.features(images)
        logits, jacobian = self._classify(z), self.jacobian(z)
        diagonal = jacobian.diagonal(dim1=1, dim2=2)
        equilibrium = 0.1 * (20 * self.f(z.new_zeros(()), z)).square().mean()
        negative = 10 * torch.exp(diagonal + 1).mean()
        dominant = 0.1 * (jacobian.abs().sum(dim=2) - 2 * diagonal.abs()).relu().mean()
        return logits, functional.cross_entropy(logits, targets) + equilibrium + negative + dominant

    def _classify(self, z: Tensor) -> Tensor:
        return self.head(solve([self.f] * self.config.steps, z, 0, _SODEF_END, self.config, self.dynamics))


class SonetConfig(GroupNormStem, Solving):
    name: Literal["sonet"] = "sonet"
    solver: FixedGrid | Adaptive = "dopri5"
    tolerance: float = Field(default=0.1, gt=0)


class SkewDynamics(nn.Module):
    """SONet's dynamics on y and z, joined: dy/dt = act(conv(z, K)) and dz/dt = act(-convT(y, K)), with one kernel K."""

    def __init__(self, config: SonetConfig) -> None:
        super().__init__()
        self.widths = [2 * config.channels, config.channels]
        self.conv = nn.Conv2d(config.channels, 2 * config.channels, 3, padding=1, bias=False)
        self.act_y, self.act_z = (nn.Sequential(nn.GroupNorm(config.groups, w), nn.LeakyReLU()) for w in self.widths)

    def forward(self, t: Tensor, state: Tensor) -> Tensor:
        y, z = state.split(self.widths, dim=1)
        back = functional.conv_transpose2d(y, self.conv.weight, padding=1)
        return torch.cat([self.act_y(self.conv(z)), self.act_z(-back)], dim=1)


class Sonet(Model):
    def __init__(self, config: SonetConfig, in_channels: int, classes: int) -> None:
        super().__init__(in_channels)
        self.config = config
        self.stem = config.build_stem(in_channels)
        self.dynamics = SkewDynamics(config)
        self.head = pooled_head(2 * config.channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        start = self.stem(self.normalize(images)).repeat(1, 3, 1, 1)  # y is the input twice, and z is the input.
        end = solve([self.dynamics] * self.config.steps, start, 0, 1, self.config, self.dynamics)
        return self.head(end[:, : 2 * self.config.channels])
