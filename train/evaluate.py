"""Scoring a model in PyTorch, to pick an epoch and to report on it. The audit is the measure of robustness."""

import torch
from torch.nn import functional

from ..perturb import Threat, pgd
from ..runtime.schema import Record
from .data import DeviceImages
from .models import Model

_ATTACK_STEPS = 10


class Score(Record):
    accuracy: float
    robust: float | None
    """Under a short PGD, if the training is adversarial."""
    loss: float

    @property
    def merit(self) -> tuple[float, float]:
        return self.accuracy if self.robust is None else self.robust, -self.loss


@torch.no_grad()
def evaluate(model: Model, data: DeviceImages, eps: float | None = None) -> Score:
    """Score the model on `data`. Raise `FloatingPointError` if the model's answers are not finite."""
    right = withstood = loss = 0.0
    generator = torch.Generator().manual_seed(0)
    for images, labels in data.batches():
        logits = model(images)
        if not logits.isfinite().all():
            raise FloatingPointError("the logits")
        correct = logits.argmax(dim=1) == labels
        right += correct.sum().item()
        loss += functional.cross_entropy(logits, labels, reduction="sum").item()
        if eps is not None:
            found = pgd(model, images, labels, Threat(eps), generator=generator, steps=_ATTACK_STEPS, gap=0)
            withstood += (correct & (found.margins > 0)).sum().item()
    count = len(data)
    return Score(accuracy=right / count, robust=None if eps is None else withstood / count, loss=loss / count)
