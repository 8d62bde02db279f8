"""Ever smaller copies of a model, not yet trained: first by its resolution, and then by its channels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from ...compress import SHRINKING, SIDE_STEP, Pruner, Samples, at_resolution
from ...runtime.schema import InputShape
from .candidates import Candidate
from .trials import Trials

_WORK = (0.7, 0.52, 0.4, 0.3, 0.2)
"""The shares of the multiplications to keep."""
_LEAST_SCALE = 0.55
_LEAST_SIDE = 96
_WORTH_PRUNING = 0.85
_FEWEST_IMAGES = 1000
_FEWEST_FOR_A_CLASS = 50
_LEAST_DIFFERING = 0.02
"""The share of images on which even a well trained copy is right where the original is wrong, or the reverse."""


def why_not_shrink(trials: Trials) -> str | None:
    """What makes it hopeless."""
    images, needed = trials.data.to_train_on, max(_FEWEST_IMAGES, _FEWEST_FOR_A_CLASS * len(trials.source.classes))
    if images < needed:
        return f"that takes {needed:,} images to train on, and there are {images:,} to spare"
    if not trials.screen.could_keep(_LEAST_DIFFERING):
        return f"{trials.screen.audited:,} test images are too few to show that a retrained copy is within the limit"
    if not trials.seconds_for(SHRINKING, last=True):
        return "too little time was left to train it: --minutes gives it more"
    return None


def smaller_copies(exact: Candidate, shape: InputShape, samples: Samples) -> Iterator[Candidate]:
    """From the least changed. `samples` rank the channels."""
    full = min(shape.height, shape.width)
    least = max(_LEAST_SIDE, _LEAST_SCALE * full)
    resized = cache(partial(at_resolution, exact.graph))

    @cache
    def pruner(side: int | None) -> Pruner:
        return Pruner((side and resized(side)) or exact.graph, samples)

    seen = {exact.plan}
    for work in _WORK:
        side = SIDE_STEP * math.ceil(max(least, full * math.sqrt(work) - SIDE_STEP / 2) / SIDE_STEP)
        side = side if side < full and resized(side) else None
        left = work / ((side or full) / full) ** 2
        left = max(left, pruner(side).least_work) if left <= _WORTH_PRUNING else 1
        plan = replace(exact.plan, side=side, width=round(100 * left) if left <= _WORTH_PRUNING else None)
        if plan not in seen:
            seen.add(plan)
            graph = pruner(side).prune(left) if plan.width else (side and resized(side)) or exact.graph
            yield replace(exact, plan=plan, graph=graph)
