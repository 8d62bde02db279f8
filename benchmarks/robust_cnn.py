"""A small adversarially trained CNN, for benchmarks that need a model which is hard to attack."""

import math
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from edgeproof.datasets import Dataset
from edgeproof.train.data import as_input

_BATCH = 128
_ATTACK_STEPS = 3


def robust_cnn(dataset: Dataset, eps: float, epochs: int, cache: Path | None) -> nn.Sequential:
    """Trained on PGD examples (Madry et al. 2018), or read from `cache` if it was trained before."""
    height, width, channels = dataset.train.items.shape[1:]
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(channels, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 128), nn.ReLU()),
        nn.Linear(128, len(dataset.classes)),
    )
    if cache and cache.exists():
        model.load_state_dict(safetensors.torch.load_file(cache))
    else:
        _fit(model, torch.tensor(dataset.train.items), torch.tensor(dataset.train.labels), eps, epochs)
        if cache:
            safetensors.torch.save_file(model.state_dict(), cache)
    return model.eval().requires_grad_(False)


def _fit(model: nn.Module, pixels: torch.Tensor, labels: torch.Tensor, eps: float, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    total = epochs * math.ceil(len(labels) / _BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=total)
    batches = (batch for _ in range(epochs) for batch in torch.randperm(len(labels)).split(_BATCH))
    for step, batch in enumerate(batches):
        budget = eps * min(1, 4 * (step + 1) / total)  # At full strength from the start, it learns nothing.
        clean, truth = as_input(pixels[batch]), labels[batch]
        images = clean + budget * (2 * torch.rand_like(clean) - 1)
        for _ in range(_ATTACK_STEPS):
            images.requires_grad_()
            (gradient,) = torch.autograd.grad(functional.cross_entropy(model(images), truth), images)
            images = (
                (images.detach() + 0.6 * budget * gradient.sign()).clamp(clean - budget, clean + budget).clamp(0, 1)
            )
        optimizer.zero_grad()
        functional.cross_entropy(model(images), truth).backward()
        optimizer.step()
        schedule.step()
