"""Accuracy at other budgets, from a short attack. No verdict rests on these figures."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

import torch

from ..perturb import Threat, pgd
from .sampling import Chunk
from .subject import Subject
from .worst import Worst

_LEVELS = {
    "linf": [level / 255 for level in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)],
    "l2": [0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8],
}


def halving_eps(reference: Subject, trial: Chunk, threat: Threat, batch: int, *, least: float) -> float:
    """An eps at which the reference keeps about half of its accuracy, where a loss is easiest to see."""

    @cache
    def accuracy(eps: float) -> float:
        return _attacked(Worst(reference, trial.images, trial.labels, replace(threat, eps=eps)), batch)

    known, half = _LEVELS[threat.norm], accuracy(0) / 2
    levels = [eps for eps in known if eps >= 0.99 * least] or known[-1:]
    below = bisect_left(levels, True, key=lambda eps: accuracy(eps) <= half)
    return min(levels[max(0, below - 1) : below + 1], key=lambda eps: abs(accuracy(eps) - half))


def curve(subject: Subject, chunk: Chunk, threat: Threat, batch: int) -> tuple[tuple[float, float], ...]:
    """Up to twice the audit's eps. An image that is broken at one budget stays broken at the next."""
    worst, points = Worst(subject, chunk.images, chunk.labels, threat), {}
    for share in (0, 0.25, 0.5, 1, 1.5, 2):
        worst.threat = replace(threat, eps=share * threat.eps)
        points[worst.threat.radius] = _attacked(worst, batch)
    return tuple(points.items()) if len(points) > 1 else ()


def _attacked(worst: Worst, batch: int) -> float:
    generator, model, device = torch.Generator().manual_seed(0), worst.subject.differentiable(), worst.subject.device
    for rows in worst.standing().split(batch) if worst.threat.radius and worst.unbroken.any() else ():
        images, labels = worst.images[rows].to(device), worst.labels[rows].to(device)
        worst.offer("pgd", rows, pgd(model, images, labels, worst.threat, generator=generator, steps=10).examples)
    return float(worst.scores.mean())
