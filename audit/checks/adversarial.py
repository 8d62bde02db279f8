"""The adversarial check: each image's worst example, from any attack on any of the models."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from ...perturb import ARC_ROUNDS, EOT_DRAWS, RIVALS, fgsm
from ..attacks.efforts import AttackName, Rounds
from ..attacks.gradients import ARC_MEMBERS
from ..attacks.signs import Sign
from ..attacks.suite import ATTACKS, AttackSuite, attack_all
from ..models.model import ModelUnderTest, Scores
from .check import Check, Job, Pace, Rows

_LATER_ROUNDS = 1.3
"""What all of an attack's rounds cost, against its first."""
_LATER_ROUNDING = 0.2
"""The share of the images that take the later rounds of the attack on the rounding."""


class AttackRows(Rows):
    within_reach: NDArray[np.bool_]
    """Images that the engine got right, and that count as lost since the attack on its rounding was closing in."""
    met_workaround: NDArray[np.bool_]
    """Images that met the slower attacks, for masked gradients."""
    found_by: NDArray[np.str_]
    after: dict[AttackName, Scores] = Field(default_factory=dict)
    """The score once that attack and all earlier ones have run."""
    alone: dict[AttackName, Scores] = Field(default_factory=dict)

    @property
    def at_best(self) -> Scores:
        return self.scores + self.within_reach


class Adversarial(Check):
    rows = AttackRows

    def measure(self, job: Job) -> list[AttackRows]:
        suites = [AttackSuite(model, job.chunk, job.options, job.seed) for model in job.models]
        if job.earlier:
            suites[0].take_up(torch.as_tensor(job.earlier.examples).permute(0, 3, 1, 2))
        attack_all(suites, job.announce)
        return list(map(_rows, suites))

    def seconds_an_image(self, job: Job, paces: Sequence[Pace]) -> float:
        queries, total = job.options.plan.queries_without_twin, 8 * super().seconds_an_image(job, paces)
        for model, pace in zip(job.models, paces, strict=True):
            blind = pace.seconds_an_image * pace.accuracy * queries / 2
            total += _attack_seconds(model, job, pace) if model.twin else blind
        return total

    def figures(self, rows: AttackRows, reference: AttackRows) -> dict[str, Any]:
        after = {name: s.mean() for name, s in rows.after.items() if name != "workaround" or rows.met_workaround.any()}
        alone = {name: scores.mean() for name, scores in rows.alone.items()}
        return {"after": after, "alone": alone, "within_reach": int(rows.within_reach.sum())}


CHECK = Adversarial()


def _rows(suite: AttackSuite) -> AttackRows:
    worst, model = suite.worst, suite.model
    examples, (scores, answers) = worst.examples.permute(0, 2, 3, 1).numpy(), model.judge(worst.examples, worst.labels)
    scores = np.floor(scores) if suite.on_labels else scores  # The attack ends once it has changed any label.
    presumed, after, latest = suite.within_reach & (scores > 0), dict[AttackName, Scores](), scores
    for attack in ATTACKS[1:]:  # Another chunk may need the workaround, and every array must cover them all.
        if attack.name in suite.after or attack.name == "workaround":
            after[attack.name] = latest = suite.after.get(attack.name, latest)
    return AttackRows(
        scores=scores * ~presumed,
        answers=answers,
        within_reach=presumed,
        met_workaround=np.full(len(scores), "workaround" in suite.after),
        found_by=np.where(presumed, "within reach", worst.found_by),
        after=after,
        alone=suite.alone,
        signs={Sign.WORKAROUND_WINS: np.zeros(len(scores))} | suite.signs,
        examples=np.rint(255 * examples).astype(np.uint8) if worst.threat.uint8 else examples,
    )


def _attack_seconds(model: ModelUnderTest, job: Job, pace: Pace) -> float:
    trial, options, plan, device = job.chunk, job.options, job.options.plan, model.device
    step = partial(fgsm, model.differentiable(), trial.images.to(device), trial.labels.to(device), options.threat)
    step()  # The first call also sets up its kernels.
    start = time.perf_counter()
    examples = step().cpu()
    gradient = (time.perf_counter() - start) / len(trial)
    survivors = float(model.compare(examples, trial.labels, model.draw_paths(1))[0].mean())

    firsts = [(plan.untargeted[0], 1), *((first, RIVALS) for first in plan.targeted[:1])]
    steps = _LATER_ROUNDS * sum(first.steps * model.draws(first.draws) * runs for first, runs in firsts)
    steps += plan.autoattack * (200 * EOT_DRAWS if model.paths else 100 * (1 + 2 * RIVALS))
    steps += ("arc" in options.attacks) * ARC_ROUNDS * RIVALS * model.draws(ARC_MEMBERS)
    queries = plan.square_queries
    if model.rounds:
        steps += 2 * _expected_length(plan.rounding.steps)
        queries += _expected_length(plan.rounding.queries)
    standing = pace.accuracy / 2 if options.terms.eps is None else survivors
    return gradient * (10 * pace.accuracy + steps * standing) + pace.seconds_an_image * queries * standing


def _expected_length(rounds: Rounds) -> float:
    first, *later = (length for length, _ in rounds)
    return first + _LATER_ROUNDING * sum(later)
