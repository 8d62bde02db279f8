"""Gradient attacks on one model through its twin, spent on the images that they can still break."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ...perturb import (
    IterativeAttack,
    Scorer,
    arc,
    climb,
    fgsm,
    gradient_parts,
    log_odds_of_error,
    loss_gradient,
    margin,
    paper_pgd,
    rivals,
)
from ..models.model import Scores
from .efforts import AttackName, AttackPlan, Round
from .halved import halved_twin
from .worst import WorstExamples

_FGSM_DRAWS = 4
ARC_MEMBERS = 8
_GAP = 0.05
"""How far past the boundary an attack goes before it stops, as a share of a typical clean margin."""


class GradientAttacks:
    @classmethod
    def on(
        cls, worst: WorstExamples, generator: torch.Generator, batch: int, *, relaxed: bool = False
    ) -> "GradientAttacks":
        """Start from the twin's scores and gradients on the clean images."""
        twin, device, logits, dead = worst.model.differentiable(relaxed=relaxed), worst.model.device, [], []
        for images, labels in zip(worst.images.split(batch), worst.labels.split(batch), strict=True):
            loss = partial(log_odds_of_error, labels=labels.to(device))
            gradient, (found,) = loss_gradient(twin, images.to(device), loss)
            logits.append(found.cpu())
            dead.append(~(gradient.flatten(1).isfinite().all(dim=1) & gradient.flatten(1).any(dim=1)).cpu())
        return cls(worst, generator, batch, twin, torch.cat(logits), torch.cat(dead))

    def __init__(
        self, worst: WorstExamples, generator: torch.Generator, batch: int, twin: Scorer, logits: Tensor, dead: Tensor
    ) -> None:
        self._worst, self._model, self._threat = worst, worst.model, worst.threat
        self._generator, self._batch, self._twin, self._logits = generator, batch, twin, logits
        self._gap = _GAP * float(margin(logits, worst.labels).abs().nanmedian())
        self.dead = dead.numpy()
        """Where the clean image's gradient is zero or not finite."""
        self.unfinished = np.zeros(len(worst.images), bool)
        """Where an attack ran out of rounds while the lead was still falling."""
        self.twin_fooled = np.zeros(len(worst.images), bool)

    @cached_property
    def _halved(self) -> Scorer | None:
        return halved_twin(self._worst, self._batch)

    def fgsm(self, rows: Tensor) -> Tensor:
        attack = partial(fgsm, self._twin, threat=self._threat, draws=self._model.draws(_FGSM_DRAWS))
        return self._once("fgsm", rows, attack)

    def paper_pgd(self, rows: Tensor) -> Tensor:
        return self._once("paper-pgd", rows, partial(paper_pgd, self._twin, threat=self._threat))

    def arc(self, rows: Tensor) -> Tensor:
        """Run ARC. Sampled paths stand in for the members, which are too many to list."""
        paths = self._model.draw_paths(ARC_MEMBERS)
        members = [(1 / len(paths), self._model.differentiable(path)) for path in paths]
        return self._once("arc", rows, partial(arc, members, threat=self._threat))

    def autoattack(self, seed: int) -> None:
        classes, random = self._logits.shape[1], self._model.paths is not None
        for part in gradient_parts(self._twin, self._threat, classes=classes, random=random, seed=seed):
            self._once("autoattack", self._worst.standing(), part)

    def untargeted(self, plan: AttackPlan, rows: Tensor) -> Scores:
        """Attack `rows`, broken or not, and return the lowest score that this attack alone reached on each."""
        return self._pursue(plan.name, plan.attack, plan.untargeted, rows, None)

    def targeted(self, plan: AttackPlan, name: AttackName) -> None:
        rows, most = self._worst.standing(), math.ceil(plan.targeted_share * len(self._worst.images))
        rows = rows[self._worst.margins[rows.numpy()].argsort()[:most]] if len(rows) > most else rows
        targets = rivals(self._logits[rows], self._worst.labels[rows])
        self._pursue(name, plan.attack, plan.targeted, rows.repeat(targets.shape[1]), targets.T.flatten())

    def ties(self) -> None:
        """Aim for a tie with an earlier class, which on a saturated output is as good as a win."""
        low, high = self._model.saturation
        for bound, loss in ((None if low is None else -low, _sinking), (high, _earlier_rising)):
            rows = self._worst.standing()
            rows = rows[self._worst.labels[rows] > 0]
            for part in rows.split(self._batch) if bound is not None and len(rows) else ():
                start = loss(self._logits[part], self._worst.labels[part])
                covered = self._climb(part, loss, 5) - start
                near = (3 * covered >= (bound or 0) - start) & torch.from_numpy(self._worst.unbroken)[part]
                if near.any():
                    self._climb(part[near], loss, 50)

    def _climb(self, rows: Tensor, loss: Callable[[Tensor, Tensor], Tensor], steps: int) -> Tensor:
        (images, labels), shares = self._on_device(rows), torch.linspace(1, 1 / steps, steps).tolist()
        examples = climb(
            self._twin, images, lambda logits: loss(logits, labels), self._threat, shares, draws=self._model.draws(2)
        )
        self._worst.offer("ties", rows, examples)
        with torch.no_grad():
            return loss(self._twin(examples), labels).cpu()

    def _pursue(
        self, name: AttackName, attack: IterativeAttack, rounds: Sequence[Round], rows: Tensor, targets: Tensor | None
    ) -> Scores:
        """Short runs for every (image, target) pair, and longer ones only for those that came close."""
        worst, reached = self._worst, np.ones(len(self._worst.images))
        clean = margin(self._logits[rows], worst.labels[rows], targets)
        left, unfinished = clean.clone(), torch.zeros(len(rows), dtype=torch.bool)
        for number, this in enumerate(rounds):
            chosen = unfinished | (left <= this.lead_left * (clean - left)) if number else torch.ones_like(unfinished)
            waiting = chosen.nonzero()[:, 0]
            while True:
                if number or targets is not None:
                    waiting = waiting[torch.from_numpy(worst.unbroken)[rows[waiting]]]
                pairs, waiting = waiting[: self._batch], waiting[self._batch :]
                if not len(pairs):
                    break
                images, labels = self._on_device(rows[pairs])
                halved = self._halved if this.halved else None
                found = attack(
                    halved or self._twin,
                    images,
                    labels,
                    self._threat,
                    generator=self._generator,
                    steps=this.steps,
                    targets=None if targets is None else targets[pairs].to(images.device),
                    draws=self._model.draws(this.draws),
                    # If the engine withstood an example that fooled the twin, the next round goes further.
                    gap=self._gap * 3**number,
                )
                np.minimum.at(reached, rows[pairs].numpy(), worst.offer(name, rows[pairs], found.examples)[1])
                # An example that fools only the bfloat16 twin says nothing of the exact one, which takes it up next.
                margins = found.margins.cpu().clamp(min=0 if halved else -torch.inf)
                left[pairs], unfinished[pairs] = left[pairs].minimum(margins), found.unfinished.cpu()
        self.unfinished[rows[unfinished].numpy()] = True
        self.twin_fooled[rows[left < -self._gap].numpy()] = True
        return reached

    def _once(self, name: AttackName, rows: Tensor, attack: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Returns the chunk's images, with this attack's examples in `rows`."""
        examples = self._worst.images.clone()
        for part in rows.split(self._batch) if len(rows) else ():
            examples[part] = self._worst.offer(name, part, attack(*self._on_device(part)))[0]
        return examples

    def _on_device(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        device = self._model.device
        return self._worst.images[rows].to(device), self._worst.labels[rows].to(device)


def _sinking(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.gather(1, labels[:, None])[:, 0]


def _earlier_rising(logits: Tensor, labels: Tensor) -> Tensor:
    later = torch.arange(logits.shape[1], device=logits.device) >= labels[:, None]
    return logits.masked_fill(later, -torch.inf).logsumexp(dim=1)
