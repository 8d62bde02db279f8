"""The twin in bfloat16, for the short first rounds that only sort the images. The close ones go on in FP32."""

from functools import partial

import torch
from torch import Tensor

from ...graph import has_bfloat16
from ...perturb import Scorer, log_odds_of_error, loss_gradient, margin
from .worst import WorstExamples

_TRIED = 32
_LEAST_ALIGNED = 0.97
"""The share of the exact step's gain that a step along the bfloat16 gradient must have."""
_MOST_NOISE = 0.03
"""The error of a margin, as a share of what one step takes off it. The next round takes several times that."""


def halved_twin(worst: WorstExamples, batch: int) -> Scorer | None:
    """Give the bfloat16 twin, if it is faster here and follows the exact one closely on some of these images."""
    model = worst.model
    if model.twin is None or model.twin.rounds or model.device.type != "cpu" or not has_bfloat16(model.device):
        return None
    images, labels = (x[: min(batch, _TRIED)] for x in (worst.images, worst.labels))
    exact = model.differentiable(None if model.paths is None else model.paths.first)
    loss = partial(log_odds_of_error, labels=labels)
    try:
        (ours, (our_logits,)), (theirs, (their_logits,)) = (
            loss_gradient(m, images, loss) for m in (_halved(exact), exact)
        )
    except (RuntimeError, ValueError):  # An operator has no kernel for bfloat16.
        return None
    gains, exact_gains = ((theirs * worst.threat.direction(x)).flatten(1).sum(dim=1) for x in (ours, theirs))
    noise = (margin(our_logits, labels) - margin(their_logits, labels)).abs()
    close = (gains / exact_gains).mean() >= _LEAST_ALIGNED
    quiet = (noise / (worst.threat.radius * exact_gains)).mean() <= _MOST_NOISE
    return _halved(model.differentiable()) if close and quiet else None


def _halved(twin: Scorer) -> Scorer:
    def run(images: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return twin(images).float()

    return run
