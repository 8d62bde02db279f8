"""Gradient attacks in the L-infinity ball, for any classifier from [0, 1] images to logits.

A random classifier draws its own randomness on each call. `draws` averages its gradient over that many
calls (expectation over transformation, EOT).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Model = Callable[[Tensor], Tensor]


def project(proposals: Tensor, images: Tensor, eps: float) -> Tensor:
    """The nearest images that the threat model allows. A NaN pixel stays as it was."""
    proposals = torch.where(proposals.isnan(), images, proposals)
    return proposals.clamp(images - eps, images + eps).clamp(0, 1)


def log_odds_of_error(logits: Tensor, labels: Tensor) -> Tensor:
    """Rises with cross-entropy and has its gradient's direction, but never saturates on a confident model."""
    others = logits.scatter(1, labels[:, None], -math.inf)
    return others.logsumexp(dim=1) - logits.gather(1, labels[:, None])[:, 0]


def loss_gradient(model: Model, images: Tensor, labels: Tensor, *, draws: int = 1) -> tuple[Tensor, Tensor]:
    """The gradient of each image's loss, and that image's logits on the last draw."""
    images = images.detach().requires_grad_()

    def once() -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            logits = model(images)
            (gradient,) = torch.autograd.grad(log_odds_of_error(logits, labels).sum(), images)
        return gradient, logits.detach()

    total, logits = once()
    for _ in range(draws - 1):
        gradient, logits = once()
        total = total + gradient
    return total / draws, logits


def fgsm(model: Model, images: Tensor, labels: Tensor, *, eps: float, draws: int = 1) -> Tensor:
    """One step of size `eps` (Goodfellow et al. 2015)."""
    gradient, _ = loss_gradient(model, images, labels, draws=draws)
    return project(images + eps * gradient.sign(), images, eps)


def pgd(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    generator: torch.Generator,
    steps: int = 20,
    draws: int = 1,
) -> Tensor:
    """Projected gradient descent from a random start (Madry et al. 2018).

    The step shrinks along a cosine from `eps`, so the search first crosses the ball and then settles.
    """
    start = torch.rand(images.shape, generator=generator).to(images.device)
    current = best = project(images + eps * (2 * start - 1), images, eps)
    best_margin = torch.full((len(images),), math.inf, device=images.device)
    for step in range(steps + 1):
        if step < steps:
            gradient, logits = loss_gradient(model, current, labels, draws=draws)
        else:
            with torch.no_grad():
                gradient, logits = torch.zeros_like(current), model(current)
        found = margin(logits, labels)
        better = found < best_margin
        best = torch.where(better.view(-1, 1, 1, 1), current, best)
        best_margin = torch.where(better, found, best_margin)
        size = eps * (1 + math.cos(math.pi * step / steps)) / 2
        current = project(current + size * gradient.sign(), images, eps)
    # One draw's margin would pick the luckiest draw, not the best image.
    return best if draws == 1 else current


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the true class leads the best other one."""
    others = logits.scatter(1, labels[:, None], -math.inf)
    return logits.gather(1, labels[:, None])[:, 0] - others.amax(dim=1)
