"""The training loop."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..runtime.errors import InputError
from ..runtime.progress import Progress
from .augment import AUGMENTATIONS
from .recipes import Recipe


def as_input(pixels: Tensor) -> Tensor:
    """NHWC uint8 as NCHW in [0, 1]: the tensor that the runtime makes of the same pixels."""
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


def fit(model: nn.Module, pixels: Tensor, labels: Tensor, recipe: Recipe, *, seed: int, progress: Progress) -> None:
    """Train in place, on the device that holds the model and the data."""
    optimizer = _optimizer(model, recipe)
    generator = torch.Generator(pixels.device).manual_seed(seed)
    augment = AUGMENTATIONS.get(recipe.augmentation)
    # Batches of nearly equal size: a last batch of two images would skew BatchNorm's statistics.
    batches = math.ceil(len(pixels) / recipe.batch_size)
    total = recipe.epochs * batches
    model.train()
    for epoch in range(recipe.epochs):
        order = torch.randperm(len(pixels), generator=generator, device=pixels.device)
        loss_sum = 0.0
        for index, batch in enumerate(order.tensor_split(batches)):
            step = epoch * batches + index
            for group in optimizer.param_groups:
                group["lr"] = recipe.rate_at(step / total)
            images = as_input(pixels[batch])
            loss = functional.cross_entropy(model(augment(images, generator) if augment else images), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss_sum += loss.item()
            if not math.isfinite(loss_sum):
                raise InputError(f"the loss became {loss_sum} in epoch {epoch + 1}: lower --learning-rate")
            progress(
                "training",
                step + 1,
                total,
                f"epoch {epoch + 1}/{recipe.epochs}, loss {loss_sum / (index + 1):.3f}",
            )
    model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, pixels: Tensor, labels: Tensor) -> float:
    predictions = torch.cat([model(as_input(batch)).argmax(dim=1) for batch in pixels.split(128)])
    return (predictions == labels).sum().item() / len(labels)


def _optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "adam":
        return torch.optim.Adam(model.parameters(), weight_decay=recipe.weight_decay)
    return torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=recipe.weight_decay)
