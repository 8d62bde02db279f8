"""Random pixel noise."""

import torch
from torch import Tensor


def gaussian_noise(images: Tensor, sigma: float | Tensor, *, generator: torch.Generator) -> Tensor:
    """Add noise with standard deviation `sigma` to images in [0, 1], and clip."""
    noise = torch.randn(images.shape, generator=generator, device=generator.device)
    return (images + sigma * noise.to(images.device)).clamp(0, 1)
