"""DCC-ECNN: three DenseNet paths, each of which also reads its neighbour's features between blocks."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from .parts import Model, PoolingStem, conv3x3, norm_relu, pooled_head

T = TypeVar("T")


class DccEcnnConfig(PoolingStem):
    name: Literal["dcc-ecnn", "densenet", "dense-ensemble"] = "dcc-ecnn"
    growth: int = Field(default=32, ge=1, le=1024)
    depths: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field(default=(4, 6, 8), min_length=1, max_length=8)
    """Layers in each block, one number for each path."""
    cross_connected: bool = True
    final_norm: bool = False
    """Whether BatchNorm and ReLU come before the last pooling, as they do in DenseNet but not in the paper."""

    def sources(self, paths: Sequence[T]) -> list[tuple[T, ...]]:
        """Return what each path's next block reads. The cross-connections are 1+2, 2+3 and 3+1."""
        if not self.cross_connected:
            return [(own,) for own in paths]
        return [(own, paths[(index + 1) % len(paths)]) for index, own in enumerate(paths)]


class DenseLayer(nn.Module):
    def __init__(self, channels: int, config: DccEcnnConfig) -> None:
        super().__init__()
        self.grow = nn.Sequential(*norm_relu(channels), conv3x3(channels, config.growth), nn.Dropout(config.dropout))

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


class DccEcnn(Model):
    def __init__(self, config: DccEcnnConfig, in_channels: int, classes: int) -> None:
        super().__init__(in_channels)
        self.config = config
        self.stem = config.build_stem(in_channels)
        stages: list[Stage] = []
        widths = [config.stem_channels] * len(config.depths)
        for block in range(1, config.blocks + 1):
            stages.append(Stage(widths, config, last=block == config.blocks))
            widths = list(map(sum, config.sources(stages[-1].widths)))
        self.stages = nn.ModuleList(stages)
        joined = sum(stages[-1].widths)
        self.head = pooled_head(joined, classes, *(norm_relu(joined) if config.final_norm else ()))

    def forward(self, images: Tensor) -> Tensor:
        first, *later = self.stages
        outputs = first([self.stem(self.normalize(images))] * len(self.config.depths))
        for stage in later:
            outputs = stage([torch.cat(sources, dim=1) for sources in self.config.sources(outputs)])
        return self.head(torch.cat(outputs, dim=1))


def _transition(channels: int) -> nn.Sequential:
    return nn.Sequential(*norm_relu(channels), nn.Conv2d(channels, channels // 2, 1, bias=False), nn.AvgPool2d(2))
