"""Whether a twin follows its engine, and whether its gradients say anything."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...graph import twin_batch
from ...perturb import Scorer, Threat, fgsm, log_odds_of_error, loss_gradient
from ...runtime.probes import TOLERANCE
from ...runtime.verdict import paired_drop
from ..sampling import Chunk
from .model import ModelUnderTest

_LEAST_DELIVERED = 0.05


def about_the_twin(model: ModelUnderTest, trial: Chunk) -> Iterator[str]:
    """Try a twin on a few images before the audit proper, and word each doubt about it."""
    if model.twin is None:
        return
    path, device, batch = model.draw_path(), model.device, twin_batch(trial.shape)
    parts = list(zip(trial.images.to(device).split(batch), trial.labels.to(device).split(batch), strict=True))
    found = np.concatenate([model.twin.output(images, path) for images, _ in parts])
    expected = model.engine.run(trial.images.numpy(), path)
    errors = np.nan_to_num(np.abs(found - expected).max(axis=1) / max(1.0, np.abs(expected).max()), nan=1)
    precision = "int8" if model.twin.rounds else model.precision
    # One value that rounds the other way can tip a single image's softmax, so a quarter of them may be further off.
    if (error := np.quantile(errors, 1 if precision == "fp32" else 0.75)) > TOLERANCE[precision]:
        yield f"the twin of {model.name} does not match its engine: their outputs differ by {error:.1%}"

    delivered, promised = torch.stack([_rises(model.differentiable(path), *part) for part in parts]).sum(dim=0).T
    if (delivered / promised).max() < _LEAST_DELIVERED:  # NaN if the gradients are dead, which has a sign of its own.
        yield f"the gradients of {model.name} say little about how it responds to a step, a sign that they are masked"

    survivors = np.concatenate([_survive_without_limit(model, *part) for part in parts])
    if paired_drop(survivors, 0).lower > max(0.05, 1 / model.engine.classes):
        yield (
            f"{model.name} keeps {survivors.mean():.0%} of the images when the attack may change every pixel at will, "
            f"a sign of masked gradients"
        )


def _rises(twin: Scorer, images: Tensor, labels: Tensor) -> Tensor:
    """For three sizes of a step along the gradient: the rise in loss that it delivers, and the one that it promised."""
    loss = partial(log_odds_of_error, labels=labels)
    gradient, (logits,) = loss_gradient(twin, images, loss)
    rises = []
    for levels in (1, 4, 16):
        change = (images + levels * (1 / 255) * gradient.sign()).clamp(0, 1) - images
        with torch.no_grad():
            rises.append(torch.stack([(loss(twin(images + change)) - loss(logits)).sum(), (gradient * change).sum()]))
    return torch.stack(rises)


def _survive_without_limit(model: ModelUnderTest, images: Tensor, labels: Tensor) -> NDArray[np.bool_]:
    """With no random start, since that alone would leave nothing of the image."""
    images, right = images.clone(), torch.ones_like(labels, dtype=torch.bool)
    for _ in range(10):
        if right.any():
            images[right] = fgsm(model.differentiable(), images[right], labels[right], Threat(0.2))
            right[right.clone()] = (
                torch.from_numpy(model.answers(images[right].cpu())).to(labels.device) == labels[right]
            )
    return right.cpu().numpy()
