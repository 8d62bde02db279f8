"""DCC-ECNN: three DenseNet paths, each of which also reads its neighbour's features between blocks."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ...runtime.schema import Record
from .normalize import Normalize

T = TypeVar("T")


class DccEcnnConfig(Record):
    name: Literal["dcc-ecnn"] = "dcc-ecnn"
    stem: Literal["7x7", "3x3"] = "7x7"
    """The paper's stem quarters each side. "3x3" has stride 1 and no pooling."""
    stem_channels: int = Field(default=64, ge=1, le=4096)
    growth: int = Field(default=32, ge=1, le=1024)
    depths: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field(default=(4, 6, 8), min_length=2, max_length=8)
    """Layers in each block, one number for each path."""
    blocks: int = Field(default=2, ge=1, le=8)
    dropout: float = Field(default=0.2, ge=0, lt=1)

    @property
    def min_side(self) -> int:
        # Leaves the last block 2x2, so that BatchNorm has statistics even for a batch of one.
        return (4 if self.stem == "7x7" else 1) * 2**self.blocks


def with_neighbours(paths: Sequence[T]) -> list[tuple[T, T]]:
    """The cross-connections: 1+2, 2+3, 3+1."""
    return [(own, paths[(index + 1) % len(paths)]) for index, own in enumerate(paths)]


class DenseLayer(nn.Module):
    def __init__(self, channels: int, config: DccEcnnConfig) -> None:
        super().__init__()
        self.grow = nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, config.growth, 3, padding=1, bias=False),
            nn.Dropout(config.dropout),
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.grow(features)], dim=1)


class Stage(nn.Module):
    """One dense block on each path, with the transition that follows every block but the last."""

    def __init__(self, widths: Sequence[int], config: DccEcnnConfig, *, last: bool) -> None:
        super().__init__()
        self.paths = nn.ModuleList()
        self.widths: list[int] = []
        for width, depth in zip(widths, config.depths, strict=True):
            path = nn.Sequential(*(DenseLayer(width + i * config.growth, config) for i in range(depth)))
            width += depth * config.growth
            if not last:
                path.append(_transition(width))
                width //= 2
            self.paths.append(path)
            self.widths.append(width)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [path(features) for path, features in zip(self.paths, inputs, strict=True)]


class DccEcnn(nn.Module):
    def __init__(self, config: DccEcnnConfig, in_channels: int, classes: int) -> None:
        super().__init__()
        self.config = config
        self.normalize = Normalize(in_channels)
        self.stem = _stem(config, in_channels)
        stages: list[Stage] = []
        widths = [config.stem_channels] * len(config.depths)
        for block in range(1, config.blocks + 1):
            stages.append(Stage(widths, config, last=block == config.blocks))
            widths = [own + neighbour for own, neighbour in with_neighbours(stages[-1].widths)]
        self.stages = nn.ModuleList(stages)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(sum(stages[-1].widths), classes))

    def forward(self, images: Tensor) -> Tensor:
        first, *later = self.stages
        outputs = first([self.stem(self.normalize(images))] * len(self.config.depths))
        for stage in later:
            outputs = stage([torch.cat(pair, dim=1) for pair in with_neighbours(outputs)])
        return self.head(torch.cat(outputs, dim=1))


def _stem(config: DccEcnnConfig, in_channels: int) -> nn.Sequential:
    if config.stem == "3x3":
        return nn.Sequential(nn.Conv2d(in_channels, config.stem_channels, 3, padding=1, bias=False))
    return nn.Sequential(
        nn.Conv2d(in_channels, config.stem_channels, 7, stride=2, padding=3, bias=False),
        nn.MaxPool2d(3, stride=2, padding=1),
    )


def _transition(channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Conv2d(channels, channels // 2, 1, bias=False),
        nn.AvgPool2d(2),
    )
