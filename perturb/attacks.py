"""Gradient attacks. `draws` averages a random classifier's gradient over that many calls."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .losses import Loss, Scorer, log_odds_of_error, loss_gradient, margin
from .search import BestPoints, Found
from .threat import Threat


class IterativeAttack(Protocol):
    def __call__(
        self,
        model: Scorer,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        *,
        generator: torch.Generator,
        steps: int,
        targets: Tensor | None,
        draws: int,
        gap: float,
    ) -> Found: ...


def fgsm(model: Scorer, images: Tensor, labels: Tensor, threat: Threat, *, draws: int = 1) -> Tensor:
    """Take one gradient step across the whole ball (Goodfellow et al. 2015)."""
    gradient, _ = loss_gradient(model, images, lambda logits: log_odds_of_error(logits, labels), draws=draws)
    return threat.admit(images + threat.radius * threat.direction(gradient), images)


def paper_pgd(model: Scorer, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    """Run the weak attack of the papers' tables: 10 steps of eps/5 on the margin, with no random start or EOT."""
    return climb(model, images, lambda logits: -margin(logits, labels), threat, [0.2] * 10)


def climb(
    model: Scorer,
    images: Tensor,
    loss: Loss,
    threat: Threat,
    steps: Sequence[float],
    *,
    draws: int = 1,
    start: Tensor | None = None,
) -> Tensor:
    """Climb any loss from `start` or the clean images. Each of the `steps` is a share of eps."""
    points = images if start is None else start
    for share in steps:
        gradient, _ = loss_gradient(model, points, loss, draws=draws)
        points = threat.project(points + share * threat.radius * threat.direction(gradient), images)
    return threat.snap(points, images)


def pgd(
    model: Scorer,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    *,
    generator: torch.Generator,
    steps: int = 20,
    targets: Tensor | None = None,
    draws: int = 1,
    gap: float = math.inf,
) -> Found:
    """Run projected gradient descent from a random start (Madry et al. 2018).

    The step shrinks along a cosine from `eps`, so the search first crosses the ball and then settles.
    """
    search = BestPoints(model, images, labels, threat, targets, draws, gap)
    points = threat.random_start(images, generator)
    for step in range(steps + 1):
        _, gradient = search.visit(points, last=step == steps)
        points, gradient = search.drop_finished(points, gradient)
        if not len(points):
            break
        size = threat.radius * (1 + math.cos(math.pi * step / steps)) / 2
        points = threat.project(points + size * threat.direction(gradient), search.images)
    return search.result()


def apgd(
    model: Scorer,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    *,
    generator: torch.Generator,
    steps: int = 100,
    targets: Tensor | None = None,
    draws: int = 1,
    gap: float = math.inf,
) -> Found:
    """Run Auto-PGD (Croce and Hein 2020): momentum, and a step that halves for each image whose loss has stalled."""
    search = BestPoints(model, images, labels, threat, targets, draws, gap)
    points = previous = best = threat.random_start(images, generator)
    loss, gradient = search.visit(points)
    best_gradient, best_loss, checked_loss = gradient, loss, loss - 1
    size, rises = torch.full_like(loss, 2 * threat.radius), torch.zeros_like(loss)
    periods = _periods(steps)
    for step in range(1, steps + 1):
        points, previous, gradient, loss, best, best_gradient, best_loss, checked_loss, size, rises = (
            search.drop_finished(
                points, previous, gradient, loss, best, best_gradient, best_loss, checked_loss, size, rises
            )
        )
        if not len(points):
            break
        ahead = threat.project(torch.addcmul(points, _rows(size), threat.direction(gradient)), search.images)
        if step > 1:
            ahead = threat.project(0.75 * ahead + 0.5 * points - 0.25 * previous, search.images)
        previous, points, earlier_loss = points, ahead, loss
        loss, gradient = search.visit(points, last=step == steps)
        rises = rises + (loss > earlier_loss)
        better = (loss >= best_loss) | (draws > 1)
        best, best_gradient = _where(better, points, best), _where(better, gradient, best_gradient)
        best_loss = torch.where(better, loss, best_loss)
        if step in periods:
            stalled = (rises <= 0.75 * periods[step]) | (best_loss <= checked_loss)
            points, gradient = _where(stalled, best, points), _where(stalled, best_gradient, gradient)
            size, rises = torch.where(stalled, size / 2, size), torch.zeros_like(rises)
            checked_loss = torch.where(
                stalled, -math.inf, best_loss
            )  # A fresh step size gets a period to prove itself.
    return search.result()


def _periods(steps: int) -> dict[int, int]:
    """The steps at which Auto-PGD checks its progress, each with the number of steps since the last check."""
    periods, step, length = {}, 0, max(1, int(0.22 * steps))
    while (step := step + length) < steps:
        periods[step] = length
        length = max(length - max(1, int(0.03 * steps)), int(0.06 * steps), 1)
    return periods


def _rows(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _where(chosen: Tensor, these: Tensor, others: Tensor) -> Tensor:
    return torch.where(_rows(chosen), these, others)
