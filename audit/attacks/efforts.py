"""How much work each effort spends on an image."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from ...perturb import IterativeAttack, apgd, pgd
from ...runtime.terms import Effort

AttackName = Literal[
    "fgsm", "pgd", "apgd-ce", "apgd-t", "ties", "autoattack", "paper-noise", "paper-pgd", "arc", "square", "transfer",
    "workaround", "rounding",
]  # fmt: skip


@dataclass(frozen=True)
class Round:
    """One run of an attack, from a fresh start.

    It takes the images whose lead is still falling, and those whose lead is at most the share `lead_left` of what
    earlier rounds took away.
    """

    steps: int
    lead_left: float = math.inf
    draws: int = 4
    """Paths for each gradient, if the model is random."""
    halved: bool = False
    """Whether it may compute in bfloat16. A later round must then take the images that came close."""


Rounds = tuple[tuple[int, float], ...]
"""Rounds, each with its length and a factor: an image goes on if its lead is within that many times the round's gain.

Those that would go on after the last round count as lost.
"""


@dataclass(frozen=True)
class RoundingPlan:
    steps: Rounds
    """Of gradient descent through dithered rounding. The first round is run once for each schedule."""
    queries: Rounds
    """Of a random search on the engine."""


ROUNDING = RoundingPlan(steps=((6, 8), (32, 1.5), (96, 0.5)), queries=((100, 8), (300, 5), (1200, 3), (4800, 0.7)))
SHORT_ROUNDING = RoundingPlan(steps=((6, 6), (24, 1.5)), queries=((100, 6), (300, 4)))
"""Its last factors stand in for the rounds that it leaves out."""
_LONG_ROUNDING = RoundingPlan(
    steps=((12, 12), (64, 3), (256, 0.5)), queries=((400, 10), (1200, 6), (4800, 3), (19_200, 0.7))
)


@dataclass(frozen=True)
class AttackPlan:
    name: AttackName
    attack: IterativeAttack
    untargeted: tuple[Round, ...]
    targeted: tuple[Round, ...] = ()
    """Each is run for each of an image's likeliest wrong classes."""
    targeted_share: float = 1
    """Of a chunk's images, those nearest to breaking that get the targeted rounds."""
    square_queries: int = 0
    queries_without_twin: int = 2000
    autoattack: bool = False
    rounding: RoundingPlan = SHORT_ROUNDING

    def shortened(self, rounds: int) -> "AttackPlan":
        return replace(self, untargeted=self.untargeted[:rounds], targeted=self.targeted[:rounds])


_UNTARGETED = (Round(10, draws=2, halved=True), Round(30, 0.1), Round(100, 0))
_TARGETED = (Round(5, draws=2, halved=True), Round(20, 0.5), Round(100, 0.08), Round(300, 0))

PLANS: dict[Effort, AttackPlan] = {
    "quick": AttackPlan("pgd", pgd, (Round(20), Round(100, 0)), queries_without_twin=300),
    "standard": AttackPlan("apgd-ce", apgd, _UNTARGETED, _TARGETED, square_queries=150, rounding=ROUNDING),
    "full": AttackPlan(
        "apgd-ce",
        apgd,
        _UNTARGETED,
        _TARGETED,
        square_queries=5000,
        queries_without_twin=5000,
        autoattack=True,
        rounding=_LONG_ROUNDING,
    ),
}

SCREEN = AttackPlan("apgd-ce", apgd, _UNTARGETED, _TARGETED, targeted_share=0.06)

# Where gradients are masked, progress says nothing about how near an image is, so every image gets every run.
WORKAROUND = AttackPlan("workaround", pgd, (Round(50),), (Round(30),), square_queries=2000)
