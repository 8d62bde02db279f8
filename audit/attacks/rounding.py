"""The attack on one model's rounding, spent on the images whose lead it could still close."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...perturb import SCHEDULES, climb, judged_descent, loss_gradient, margin, rounding_patches
from .efforts import RoundingPlan, Rounds
from .worst import WorstExamples

_FLOAT_STEPS = (0.5, 0.4, 0.3, 0.2, 0.1, 0.05)
_DEPTH = 0.005
_MOST_AT_ONCE = 8
_NEAREST = 0.02
"""This share of the standing images takes every round, in case the gains come late."""

_Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Leftovers:
    """Images that the engine still gets right."""

    within_reach: _Flags
    """Where the attack was gaining fast enough to close the lead when its budget ended."""
    saved_by_rounding: _Flags
    """Where the same graph is fooled once its rounding is left out."""


def attack_rounding(
    worst: WorstExamples, plan: RoundingPlan, borrowed: Sequence[Tensor], generator: torch.Generator, batch: int
) -> Leftovers:
    """Attack the rounding with gradient steps, and then with a random search, whose work the steps would undo.

    `borrowed` holds other models' examples.
    """
    attack, twin = _RoundingAttack(worst, generator, batch), worst.model.twin
    fooled, near = np.zeros((2, len(worst.images)), bool)
    margins = []
    if twin and twin.has_grid:
        fooled = attack.float_form(borrowed)
        margins.append(attack.ascend(plan.steps, attack.descend, fooled))
    margins.append(attack.ascend(plan.queries, attack.search, fooled))
    if worst.model.paths is None:  # A random model's rounding differs on every path, so its gains do not carry over.
        near = worst.unbroken & (worst.margins <= np.max(margins, axis=0))
    return Leftovers(near, fooled & (worst.scores == 1) & ~near & (worst.model.paths is None))


class _RoundingAttack:
    def __init__(self, worst: WorstExamples, generator: torch.Generator, batch: int) -> None:
        self._worst, self._model, self._generator, self._batch = worst, worst.model, generator, batch
        self._path = worst.model.draw_path()
        self._slopes, self._schedules = torch.zeros_like(worst.images), SCHEDULES

    def ascend(self, rounds: Rounds, attack: Callable[[Tensor, int], Tensor], always: _Flags) -> NDArray[np.float64]:
        """Run ever longer rounds on ever fewer images. Return the lead that more of the same could close on each."""
        worst = self._worst
        closable = np.full(len(always), np.inf)
        # Rounded at random, since a chunk of large images has too few for even one.
        nearest = int(_NEAREST * worst.unbroken.sum() + float(torch.rand((), generator=self._generator)))
        for length, ahead in rounds:
            rows = np.flatnonzero(worst.unbroken)
            rows = rows[worst.margins[rows].argsort(kind="stable")]
            rows = rows[(worst.margins[rows] <= closable[rows]) | always[rows] | (np.arange(len(rows)) < nearest)]
            if not len(rows):
                return np.full(len(always), -np.inf)
            before, chosen = worst.margins[rows], torch.from_numpy(rows)
            worst.offer("rounding", chosen, attack(chosen, length))
            gains = np.nan_to_num(before - worst.margins[rows], posinf=0)
            # One image's gain is a matter of luck, so each is credited with a typical one at least. That of a broken
            # image was cut short, and that of a far one may be hidden by a saturated output.
            groups = gains[: (len(rows) + 1) // 2], gains[worst.unbroken[rows]]
            closable = np.full(len(always), ahead * max(group.mean() for group in groups if len(group)))
            closable[rows] = np.maximum(closable[rows], ahead * gains)
        return closable

    def float_form(self, borrowed: Sequence[Tensor]) -> _Flags:
        """Find where a short attack, from the best example of any model, fools the twin with its rounding left out."""
        worst, fooled = self._worst, np.zeros(len(self._worst.images), bool)
        assert self._model.twin is not None
        scores = partial(self._model.twin.unrounded, path=self._path)
        for rows in worst.standing().split(self._batch) if worst.unbroken.any() else ():
            images, labels = (x[rows].to(self._model.device) for x in (worst.images, worst.labels))
            known = torch.stack([examples[rows] for examples in (worst.examples, *borrowed)]).to(images.device)
            with torch.no_grad():
                leads, best = torch.stack([margin(scores(examples), labels) for examples in known]).min(dim=0)
                start, loss = known[best, range(len(rows))], partial(_deficit, labels=labels)
                found = climb(scores, images, loss, worst.threat, _FLOAT_STEPS, start=start)
                fooled[rows.numpy()] = (leads.minimum(margin(scores(found), labels)) < 0).cpu().numpy()
            worst.offer("rounding", rows, found)
        return fooled

    def descend(self, rows: Tensor, steps: int) -> Tensor:
        """Take gradient steps. The first round tries every schedule, and the later ones keep to the best."""
        worst, found = self._worst, {schedule: [] for schedule in self._schedules}
        for part in rows.split(self._batch):
            images, start, labels = worst.images[part], worst.examples[part], worst.labels[part]
            self._slopes[part] = self._gradient(start, labels).nan_to_num(0, 0, 0)
            run = partial(judged_descent, self._judge, self._slope, images, labels, worst.threat, start=start)
            for schedule, parts in found.items():
                parts.append(run(steps=steps, schedule=schedule))
        examples = torch.stack([torch.cat(parts) for parts in found.values()])
        leads = torch.stack([self._judge(each, worst.labels[rows]) for each in examples])
        self._schedules = (self._schedules[leads.clamp(min=0).sum(dim=1).argmin()],)
        return examples[leads.argmin(dim=0), range(len(rows))]

    def search(self, rows: Tensor, queries: int) -> Tensor:
        worst = self._worst
        patches = rounding_patches(self._slopes[rows], worst.threat, queries=queries, generator=self._generator)
        return worst.searched(rows, worst.examples[rows], patches, self._path, most_at_once=_MOST_AT_ONCE)

    def _judge(self, examples: Tensor, labels: Tensor) -> Tensor:
        return torch.from_numpy(self._model.compare(examples, labels, [self._path])[1])

    def _slope(self, examples: Tensor, labels: Tensor, sharpness: float) -> Tensor:
        """Each layer's ripple, added up. At full depth in one pass they would multiply, and drown each other."""
        plain, rippled = (self._gradient(examples, labels, depth, sharpness) for depth in (0, _DEPTH))
        return plain + (rippled - plain) / _DEPTH

    def _gradient(self, examples: Tensor, labels: Tensor, depth: float = 0, sharpness: float = 1) -> Tensor:
        twin, device = self._model.twin, self._model.device
        assert twin is not None
        scores = (
            partial(twin.rippled, path=self._path, depth=depth, sharpness=sharpness)
            if depth
            else partial(twin, path=self._path)
        )
        return loss_gradient(scores, examples.to(device), partial(_deficit, labels=labels.to(device)))[0].cpu()


def _deficit(logits: Tensor, labels: Tensor) -> Tensor:
    return -margin(logits, labels)
