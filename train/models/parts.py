"""What the models share: their interface, input normalisation, stems and the head."""

from typing import Literal

import torch
from pydantic import ConfigDict, Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from ...runtime.schema import Record


class Normalize(nn.Module):
    """The input's normalisation, kept inside the model so that every graph takes plain [0, 1] images."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def fit(self, images: Tensor) -> None:
        std, mean = torch.std_mean(images, dim=(0, 2, 3))
        self.mean.copy_(mean.view(-1, 1, 1))
        self.std.copy_(std.clamp(min=0.05).view(-1, 1, 1))  # A flat channel must not blow up its noise.

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Model(nn.Module):
    """The base of every model: a module from NCHW images in [0, 1] to logits."""

    second_stage = 0.0
    """For a model that trains in two stages, the share of the run at which the second begins."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.normalize = Normalize(in_channels)

    def training_pass(self, images: Tensor, targets: Tensor, done: float) -> tuple[Tensor, Tensor]:
        """Return the logits and loss when the share `done` of training is over. `targets` are class probabilities."""
        logits = self(images)
        return logits, functional.cross_entropy(logits, targets)


class Architecture(Record):
    model_config = ConfigDict(extra="forbid")


class GroupNormStem(Architecture):
    """The stem of the ODE models: a 3x3 convolution, then 4x4 ones that each halve the sides."""

    channels: int = Field(default=64, ge=1, le=4096)
    groups: int = Field(default=32, ge=1)
    downsamplings: int = Field(default=1, ge=1, le=8)

    @model_validator(mode="after")
    def _whole_groups(self) -> "GroupNormStem":
        if self.channels % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {self.channels} channels")
        return self

    @property
    def min_side(self) -> int:
        return 2 + 2 * 2**self.downsamplings

    def build_stem(self, in_channels: int) -> nn.Sequential:
        width = self.channels
        convs = [nn.Conv2d(in_channels, width, 3)]
        convs += [nn.Conv2d(width, width, 4, stride=2, padding=1) for _ in range(self.downsamplings)]
        return nn.Sequential(*(nn.Sequential(conv, nn.GroupNorm(self.groups, width), nn.ReLU()) for conv in convs))


class PoolingStem(Architecture):
    """The stem of DCC-ECNN and its baselines, and the number of blocks that follow it, each at half the side."""

    stem: Literal["7x7", "two-layer", "3x3"] = "7x7"
    """The paper's "7x7" quarters each side, and so does "two-layer". "3x3" has stride 1 and no pooling."""
    stem_channels: int = Field(default=64, ge=2, le=4096)
    blocks: int = Field(default=2, ge=1, le=8)
    dropout: float = Field(default=0.2, ge=0, lt=1)

    @property
    def min_side(self) -> int:
        # Leaves the last block 2x2, so that BatchNorm has statistics even for a batch of one.
        return (1 if self.stem == "3x3" else 4) * 2**self.blocks

    def build_stem(self, in_channels: int) -> nn.Sequential:
        width = self.stem_channels
        if self.stem == "3x3":
            return nn.Sequential(conv3x3(in_channels, width))
        if self.stem == "two-layer":
            first = conv3x3(in_channels, width // 2), nn.MaxPool2d(2)
            return nn.Sequential(*first, *norm_relu(width // 2), conv3x3(width // 2, width), nn.MaxPool2d(2))
        return nn.Sequential(
            nn.Conv2d(in_channels, width, 7, stride=2, padding=3, bias=False), nn.MaxPool2d(3, stride=2, padding=1)
        )


def conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)


def norm_relu(channels: int) -> tuple[nn.Module, nn.Module]:
    return nn.BatchNorm2d(channels), nn.ReLU(inplace=True)


def pooled_head(channels: int, classes: int, *before: nn.Module) -> nn.Sequential:
    return nn.Sequential(*before, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
