"""Input normalisation, kept inside the model so that every graph takes plain [0, 1] images."""

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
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
