"""Accuracy at other budgets: whether a model has any robustness, at which eps to look for a loss, and the trend."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from ...graph import twin_batch
from ...perturb import Threat, pgd
from ...runtime.verdict import paired_drop
from ..models.model import ModelUnderTest, Scores
from ..options import Options
from ..sampling import Chunk, Sampler, chunk_size
from .efforts import PLANS
from .gradients import GradientAttacks
from .worst import WorstExamples

INPUT_STEP = 1 / 255
LEAST_TO_LOSE = 0.1
"""A reference with less robust accuracy than this has none to speak of."""
FRAGILE = (
    f"the adversarial check does not apply: like most models, the reference withstands the smallest attack "
    f"on under {LEAST_TO_LOSE:.0%} of the images; --eps runs it all the same"
)

_LEVELS = {
    "linf": [level / 255 for level in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)],
    "l2": [0.02, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8],
}
_TRIED_AT_ONCE, _MOST_TRIED, _MOST_SCREENED = 64, 2000, 500
_PLAINLY_ROBUST = 0.3
_FRAGILE_ALPHA = 0.01
"""Low, since the bound is looked at after every few images."""


def smallest_eps(threat: Threat, values: int) -> float:
    """Give the least eps that means anything for an image of so many values: in L2, half a grey level in each."""
    return INPUT_STEP * (1 if threat.norm == "linf" else max(1, values**0.5 / 2))


def is_smallest(threat: Threat, values: int) -> bool:
    return threat.eps <= 1.01 * smallest_eps(threat, values)


def about_the_eps(threat: Threat, values: int) -> Iterator[str]:
    # People type 1/255 as 0.0039, which is near enough unless pixels can only move by whole steps.
    if threat.eps < (least := smallest_eps(threat, values)) * (1 - 1e-4 if threat.uint8 else 0.99):
        if threat.norm == "linf":
            yield "eps is below 1/255, the step between two pixel values"
        else:
            yield f"eps is below {least:.3g}, a change that saving an image of this size in 8 bits could make"


def too_little(robust: float) -> str:
    return (
        f"the reference keeps only {robust:.1%} at this eps, so there is too little to lose: "
        f"give another --eps, or leave the attack out with --checks clean,corruption"
    )


def with_known_eps(
    options: Options, reference: ModelUnderTest | None, sample: Sampler, known_eps: float | None
) -> Options:
    """Leave out an attack that a `reference` has nothing to lose to, or else take `known_eps` if none was given."""
    if reference and reference.twin and options.attack_is_optional and is_fragile(reference, sample, options):
        return options.unattacked("fragile")
    if options.attacked and options.terms.eps is None:
        return options.with_terms(eps=known_eps)
    return options


def has_nothing_to_lose(robust: Scores) -> bool:
    """Tell whether these scores prove a robust accuracy below `LEAST_TO_LOSE`. A doubt leaves the check in force."""
    return paired_drop(robust, 0, alpha=_FRAGILE_ALPHA).upper < LEAST_TO_LOSE


def is_fragile(reference: ModelUnderTest, sampler: Sampler, options: Options) -> bool:
    """Tell whether the reference has nothing to lose even at the smallest eps, from as few images as show that.

    An audit needs proof. A screen only predicts the audit, and takes its best guess.
    """
    threat, most = options.threat, _MOST_SCREENED if options.screening else _MOST_TRIED
    plan, generator, scores = PLANS["standard"].shortened(2), torch.Generator().manual_seed(0), np.empty(0)
    for chunk in sampler.again().chunks(min(_TRIED_AT_ONCE, chunk_size(sampler.shape))):
        least = replace(threat, eps=smallest_eps(threat, chunk.pixels[0].size))
        worst = WorstExamples(reference, chunk.images, chunk.labels, least)
        box = GradientAttacks.on(worst, generator, twin_batch(chunk.shape))
        box.untargeted(plan, worst.standing())
        if paired_drop(np.append(scores, worst.scores), 0).lower > _PLAINLY_ROBUST:
            return False
        box.targeted(plan, plan.name)
        if has_nothing_to_lose(scores := np.append(scores, worst.scores)):
            return True
        if paired_drop(scores, 0).lower > LEAST_TO_LOSE or len(scores) >= most:
            break
    return options.screening and bool(scores.mean() < LEAST_TO_LOSE)


def halving_eps(reference: ModelUnderTest, trial: Chunk, options: Options, *, least: float = 0) -> float:
    """Find an eps at which the reference keeps about half of its accuracy, where a loss is easiest to see.

    For a multi-label model, it is no larger than the one at which half of the images keep all their labels.
    """
    threat, least = options.threat, max(least, smallest_eps(options.threat, trial.pixels[0].size))
    levels = [least, *(eps for eps in _LEVELS[threat.norm] if eps > 1.01 * least)]

    def halving(labels: torch.Tensor) -> float:
        @cache
        def accuracy(eps: float) -> float:
            worst = WorstExamples(reference, trial.images, labels, replace(threat, eps=eps))
            return _attacked(worst, twin_batch(trial.shape))

        half = accuracy(0) / 2
        below = bisect_left(levels, True, key=lambda eps: accuracy(eps) <= half)
        return min(levels[max(0, below - 1) : below + 1], key=lambda eps: abs(accuracy(eps) - half))

    return min(
        halving(trial.labels), halving(reference.decisions(trial.images)) if options.terms.multi_label else np.inf
    )


def chosen_eps(robust: float) -> str:
    return f"eps was chosen to come nearest to halving the reference's score, and leaves {robust:.1%}; --eps sets it"


def curve(model: ModelUnderTest, chunk: Chunk, threat: Threat) -> tuple[tuple[float, float], ...]:
    """Measure accuracy at up to twice the audit's eps. An image that is broken at one budget stays broken."""
    worst, points = WorstExamples(model, chunk.images, chunk.labels, threat), {}
    for share in (0, 0.25, 0.5, 1, 1.5, 2):
        worst.threat = replace(threat, eps=share * threat.eps)
        points[worst.threat.radius] = _attacked(worst, twin_batch(chunk.shape))
    return tuple(points.items()) if len(points) > 1 else ()


def _attacked(worst: WorstExamples, batch: int) -> float:
    generator, twin, device = torch.Generator().manual_seed(0), worst.model.differentiable(), worst.model.device
    for rows in worst.standing().split(batch) if worst.threat.radius and worst.unbroken.any() else ():
        images, labels = worst.images[rows].to(device), worst.labels[rows].to(device)
        worst.offer("pgd", rows, pgd(twin, images, labels, worst.threat, generator=generator, steps=10).examples)
    return float(worst.scores.mean())
