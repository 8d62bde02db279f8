"""Accuracy at other budgets: whether a model has any robustness, at which eps to look for a loss, and the trend."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from ..perturb import Threat, pgd
from ..runtime.verdict import paired_drop
from .doubts import LEAST_TO_LOSE, smallest_eps
from .efforts import PLANS
from .measure import chunk_size, twin_batch
from .sampling import Chunk, Sampler
from .subject import Subject
from .whitebox import WhiteBox
from .worst import Worst

FRAGILE = (
    f"the adversarial check does not apply: like most models, the reference keeps under {LEAST_TO_LOSE:.0%} accuracy "
    f"under the smallest attack; --eps runs it all the same"
)

_LEVELS = {
    "linf": [level / 255 for level in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)],
    "l2": [0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8],
}
_TRIED_AT_ONCE, _MOST_TRIED = 64, 500
_PLAINLY_ROBUST = 0.3


def is_fragile(reference: Subject, sampler: Sampler, threat: Threat) -> bool:
    """Whether it has nothing to lose even at the smallest eps. It takes images only until that is clear."""
    plan, generator, scores = PLANS["standard"], torch.Generator().manual_seed(0), np.empty(0)
    for chunk in sampler.chunks(min(_TRIED_AT_ONCE, chunk_size(sampler.shape))):
        least = replace(threat, eps=smallest_eps(threat, chunk.pixels[0].size))
        worst = Worst(reference, chunk.images, chunk.labels, least)
        box = WhiteBox(worst, generator, twin_batch(chunk.shape))
        box.untargeted(plan.name, plan.attack, plan.untargeted[:2], worst.standing())
        if paired_drop(np.append(scores, worst.scores), 0).lower > _PLAINLY_ROBUST:
            return False
        box.targeted(plan.name, plan.attack, plan.targeted[:2])
        kept = paired_drop(scores := np.append(scores, worst.scores), 0)
        if not kept.lower < LEAST_TO_LOSE < kept.upper or len(scores) >= _MOST_TRIED:
            break
    return bool(scores.mean() < LEAST_TO_LOSE)


def halving_eps(reference: Subject, trial: Chunk, threat: Threat, batch: int, *, least: float) -> float:
    """An eps at which the reference keeps about half of its accuracy, where a loss is easiest to see."""

    @cache
    def accuracy(eps: float) -> float:
        return _attacked(Worst(reference, trial.images, trial.labels, replace(threat, eps=eps)), batch)

    known, half = _LEVELS[threat.norm], accuracy(0) / 2
    least = max(least, smallest_eps(threat, trial.pixels[0].size))
    levels = [least, *(eps for eps in known if eps > 1.01 * least)]
    below = bisect_left(levels, True, key=lambda eps: accuracy(eps) <= half)
    return min(levels[max(0, below - 1) : below + 1], key=lambda eps: abs(accuracy(eps) - half))


def chosen_eps(robust: float) -> str:
    return f"eps was chosen to come nearest to halving the reference's accuracy, and leaves {robust:.1%}; --eps sets it"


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
