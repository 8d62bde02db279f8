"""What iterative attacks share: keep each image's best point, and drop the images that are broken."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .losses import Scorer, log_odds_of_error, loss_gradient, margin
from .threat import Threat


@dataclass(frozen=True)
class Found:
    examples: Tensor
    margins: Tensor
    """The true class's lead on each example: over the target, if there was one and the model is not yet fooled."""
    unfinished: Tensor
    """Where the lead was still falling so fast that as many steps again would have closed it."""


class BestPoints:
    """A record of each image's best point. The loss is the lead over `targets`, or cross-entropy without them.

    An image is finished once the model is wrong on it by `gap`, which leaves room for an engine's rounding.
    """

    def __init__(
        self,
        model: Scorer,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        targets: Tensor | None,
        draws: int,
        gap: float,
    ) -> None:
        self.images = images
        """Those still under attack."""
        self._model, self._threat, self._draws, self._gap = model, threat, draws, gap
        self._labels, self._targets = labels, targets
        self._rows = torch.arange(len(images), device=images.device)
        self._examples = images.clone()
        self._margins = torch.full((len(images),), math.inf, device=images.device)
        self._history: list[Tensor] = []
        self._streak = torch.zeros_like(self._rows)

    def visit(self, points: Tensor, *, last: bool = False) -> tuple[Tensor, Tensor]:
        """Record one point for each image still under attack, and return the loss and its gradient there."""
        examples = self._threat.snap(points, self.images)
        if last:
            with torch.no_grad():
                gradient, outputs = torch.zeros_like(points), [self._model(examples) for _ in range(self._draws)]
        else:
            gradient, outputs = loss_gradient(self._model, examples, self._loss, draws=self._draws)
        margins = torch.stack([margin(logits, self._labels) for logits in outputs])
        loss = torch.stack([self._loss(logits) for logits in outputs]).mean(dim=0)
        lead = margins.mean(dim=0)
        if self._targets is not None:
            lead = torch.where(lead < 0, lead, -loss)
        lead = lead.nan_to_num(-math.inf)
        # A random model's lowest margin marks its unluckiest draw, not the best point, so there the latest counts.
        better = (lead <= self._margins[self._rows]) | (self._draws > 1)
        self._examples[self._rows[better]] = examples[better]
        self._margins[self._rows[better]] = lead[better]
        self._history.append(self._margins.clone())
        self._streak = (self._streak + 1) * (margins.amax(dim=0) < -self._gap)
        return loss, gradient

    def drop_finished(self, *state: Tensor) -> tuple[Tensor, ...]:
        """Stop attacking the finished images, and take their rows out of the attack's own `state` too."""
        keep = self._streak < (1 if self._draws == 1 else 2)
        if keep.all():
            return state
        self.images, self._labels, self._rows = self.images[keep], self._labels[keep], self._rows[keep]
        self._streak = self._streak[keep]
        self._targets = None if self._targets is None else self._targets[keep]
        return tuple(part[keep] for part in state)

    def result(self) -> Found:
        history = torch.stack([self._history[0], *self._history])
        # Only the very end counts, since a shrinking step always gains a little. A random lead needs longer to show.
        window = max(1, len(history) // (20 if self._draws == 1 else 5))
        fall = history[-2 * window : -window].mean(dim=0) - history[-window:].mean(dim=0)
        if self._draws > 1 and len(history) > 4:  # It also falls by chance, so two standard errors are discounted.
            fall = fall - 2 * history[len(history) // 2 :].diff(dim=0).std(dim=0) / math.sqrt(window)
        closing = self._margins < fall * len(self._history) / window
        return Found(self._examples, self._margins, (self._margins > 0) & closing)

    def _loss(self, logits: Tensor) -> Tensor:
        if self._targets is None:
            return log_odds_of_error(logits, self._labels)
        return -margin(logits, self._labels, self._targets)
