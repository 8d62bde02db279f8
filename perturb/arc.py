"""ARC (Dbouk and Shanbhag 2022): an L-infinity attack on a classifier that is drawn from known members."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .losses import Scorer, margin, rivals
from .threat import Threat

ROUNDS = 20


def arc(members: Sequence[tuple[float, Scorer]], images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    """Attack a randomly drawn classifier with ARC. `members` pairs each deterministic member with its probability."""
    members, eta = sorted(members, key=lambda member: -member[0]), threat.radius

    @torch.no_grad()
    def accuracy(points: Tensor) -> Tensor:
        examples = threat.admit(points, images)
        return torch.stack([p * (model(examples).argmax(dim=1) == labels) for p, model in members]).sum(dim=0)

    points, reached = images, accuracy(images)
    for _ in range(ROUNDS):
        local = torch.zeros_like(images)
        for index, (_, model) in enumerate(members):
            normal, distance = _nearest_boundary(model, (points + local).clamp(0, 1), labels)
            along = _total(normal * local) / _total(normal.abs()).clamp(min=1e-30)
            beta = eta / (eta - distance) * (distance + along).abs() + 0.05 * eta
            beta = torch.where((distance >= eta) | (index == 0), eta, beta)
            trial = local - beta * normal.sign()
            trial = eta * trial / trial.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
            # A step is kept only if it does no harm, so the round's step needs no second test.
            keep = (found := accuracy(points + trial)) <= reached
            local, reached = torch.where(keep.view(-1, 1, 1, 1), trial, local), torch.where(keep, found, reached)
        points = threat.project(points + local, images)
        if not reached.any():
            break
    return threat.admit(points, images)


def _nearest_boundary(model: Scorer, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the margin whose linearisation reaches zero first, and the L-infinity distance to there."""
    points = points.detach().requires_grad_()
    normal, nearest = torch.zeros_like(points), torch.full_like(_total(points.detach()), torch.inf)
    with torch.enable_grad():
        logits = model(points)
        for targets in rivals(logits.detach(), labels).T if logits.requires_grad else ():
            lead = margin(logits, labels, targets)
            (gradient,) = torch.autograd.grad(lead.sum(), points, retain_graph=True)
            distance = lead.detach().view(-1, 1, 1, 1) / _total(gradient.abs())
            closer = distance < nearest
            normal, nearest = torch.where(closer, gradient, normal), torch.where(closer, distance, nearest)
    return normal, nearest


def _total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)
