"""DCC-ECNN's plain baselines: a standard CNN, the same with shortcuts (ResNet), and several of them averaged."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from .parts import Model, PoolingStem, conv3x3, norm_relu, pooled_head


class ConvNetConfig(PoolingStem):
    name: Literal["standard-cnn", "resnet", "ensemble-cnn"] = "standard-cnn"
    width: int = Field(default=64, ge=1, le=4096)
    """The channels of the first block. Each later one has twice as many."""
    depth: int = Field(default=2, ge=1, le=64)
    """The units of two convolutions in each block."""
    residual: bool = False
    members: int = Field(default=1, ge=1, le=16)


class Unit(nn.Module):
    """Two rounds of BatchNorm, ReLU and a 3x3 convolution; with a shortcut, ResNet's pre-activation block."""

    def __init__(self, inputs: int, outputs: int, config: ConvNetConfig) -> None:
        super().__init__()
        first = *norm_relu(inputs), conv3x3(inputs, outputs), nn.Dropout(config.dropout)
        self.body = nn.Sequential(*first, *norm_relu(outputs), conv3x3(outputs, outputs))
        self.shortcut = None
        if config.residual:
            self.shortcut = nn.Sequential() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features) if self.shortcut is None else self.body(features) + self.shortcut(features)


class ConvNet(Model):
    def __init__(self, config: ConvNetConfig, in_channels: int, classes: int) -> None:
        super().__init__(in_channels)
        self.members = nn.ModuleList(_member(config, in_channels, classes) for _ in range(config.members))

    def forward(self, images: Tensor) -> Tensor:
        return self._each(images).mean(dim=0)

    def training_pass(self, images: Tensor, targets: Tensor, done: float) -> tuple[Tensor, Tensor]:
        """Return the mean logits and the summed loss. Each member has its own loss, so it learns as it would alone."""
        each = self._each(images)
        return each.mean(dim=0), torch.stack([functional.cross_entropy(logits, targets) for logits in each]).sum()

    def _each(self, images: Tensor) -> Tensor:
        normal = self.normalize(images)
        return torch.stack([member(normal) for member in self.members])


def _member(config: ConvNetConfig, in_channels: int, classes: int) -> nn.Sequential:
    layers, width = config.build_stem(in_channels), config.stem_channels
    for block in range(config.blocks):
        if block:
            layers.append(nn.AvgPool2d(2))
        for _ in range(config.depth):
            layers.append(Unit(width, width := config.width * 2**block, config))
    return layers.append(pooled_head(width, classes, *norm_relu(width)))
