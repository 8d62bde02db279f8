"""A short attack on held-out training images, which predicts whether a graph would pass the audit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from ...audit.corruption import corrupted_copies
from ...audit.efforts import PLANS
from ...audit.measure import twin_batch
from ...audit.sampling import Chunk
from ...audit.subject import Scores, Subject
from ...audit.whitebox import WhiteBox
from ...audit.worst import Worst
from ...perturb import Threat, margin
from ...runtime.verdict import ALPHA, Check, Drop, paired_drop

_ATTACK = PLANS["standard"]
_COPIES = 2
_NEAREST = 0.06


@dataclass(frozen=True)
class Screening:
    accuracies: dict[Check, float]
    drops: dict[Check, Drop]
    kept: bool


class Screen:
    def __init__(
        self, reference: Subject, chunks: Sequence[Chunk], threat: Threat, max_drop: float, audited: int
    ) -> None:
        """`audited` is the number of images that the audit will have."""
        self._max_drop, self._audited = max_drop, audited
        self._parts = [_Part(reference, chunk, threat) for chunk in chunks]
        self.images = sum(map(len, chunks))
        self.reference = _means([part.scores for part in self._parts])

    def __call__(self, subject: Subject) -> Screening:
        theirs, ours = zip(*(part.compare(subject) for part in self._parts), strict=True)
        pairs = {check: (_joined(theirs, check), _joined(ours, check)) for check in ours[0]}
        drops: dict[Check, Drop] = {check: paired_drop(*pair) for check, pair in pairs.items()}
        kept = all(self._likely_bound(a - b) <= self._max_drop for a, b in pairs.values())
        return Screening(_means(ours), drops, kept)

    def disturbance(self, subject: Subject, exact: Subject) -> float:
        """How far two models' margins differ on adversarial and corrupted images. It needs no attack of its own."""
        part, path = self._parts[0], exact.draw_paths(1)[0]
        images, labels = torch.cat([part.examples, part.corrupted[0]]).numpy(), part.chunk.labels.repeat(2)
        ours, theirs = (margin(torch.from_numpy(s.engine.run(images, path)), labels) for s in (subject, exact))
        return float((ours - theirs).abs().mean().nan_to_num(math.inf))

    def _likely_bound(self, drops: Scores) -> float:
        """The audit has one chance, so this is its upper bound if the screen has been lucky by a standard error."""
        spread = drops.std()
        return drops.mean() + spread * (len(drops) ** -0.5 + NormalDist().inv_cdf(1 - ALPHA) * self._audited**-0.5)


class _Part:
    """One chunk, with what the reference made of it."""

    def __init__(self, reference: Subject, chunk: Chunk, threat: Threat) -> None:
        self.chunk, self._reference, self._threat = chunk, reference, threat
        self.corrupted = [
            corrupted_copies(chunk.pixels, np.random.default_rng([n, *chunk.indices])) for n in range(_COPIES)
        ]
        self.examples = attack(reference, chunk, threat)
        self.scores = self._score(reference, self.examples)

    def compare(self, subject: Subject) -> tuple[dict[Check, Scores], dict[Check, Scores]]:
        """The reference's scores and the subject's. As in the audit, each also meets the other's examples."""
        if subject.sha256 == self._reference.sha256:
            return self.scores, self.scores
        chunk, examples = self.chunk, attack(subject, self.chunk, self._threat, self.examples)
        ours, theirs = self._score(subject, examples), self.scores["adversarial"].copy()
        # Not chosen by the reference's own scores: a random one would have only its lucky ones drawn again.
        if len(rows := torch.from_numpy(np.flatnonzero(ours["adversarial"] < 1))):
            worst = Worst(self._reference, chunk.images[rows], chunk.labels[rows], self._threat)
            for found in (self.examples, examples):
                worst.offer("transfer", torch.arange(len(rows)), found[rows])
            theirs[rows.numpy()] = self._reference.score(worst.examples, worst.labels)
        return {**self.scores, "adversarial": theirs}, ours

    def _score(self, subject: Subject, examples: Tensor) -> dict[Check, Scores]:
        labels = self.chunk.labels
        return {
            "clean": subject.score(self.chunk.images, labels, rounds=2),
            "adversarial": subject.score(examples, labels),
            "corruption": np.mean([subject.score(copy, labels, rounds=1) for copy in self.corrupted], axis=0),
        }


def attack(subject: Subject, chunk: Chunk, threat: Threat, borrowed: Tensor | None = None) -> Tensor:
    """Each image's worst example from the gradient attacks of a `standard` audit, the targeted ones on a few only.

    Those are the images nearest to breaking, where an attack gains most from further tries at INT8's rounding.
    """
    worst, generator = Worst(subject, chunk.images, chunk.labels, threat), torch.Generator().manual_seed(0)
    if borrowed is not None:
        worst.offer("transfer", torch.arange(len(chunk)), borrowed)
    # The long rounds cost a random model most of its time, for a few images.
    untargeted, targeted = (rounds[: 2 if subject.paths else None] for rounds in (_ATTACK.untargeted, _ATTACK.targeted))
    box = WhiteBox(worst, generator, twin_batch(chunk.shape))
    box.untargeted(_ATTACK.name, _ATTACK.attack, untargeted, worst.standing())
    if len(rows := worst.standing()):
        margins = subject.compare(worst.examples[rows], chunk.labels[rows], worst.paths)[1]
        rows = rows[margins.argsort()[: math.ceil(_NEAREST * len(chunk))]]
        near = Worst(subject, chunk.images[rows], chunk.labels[rows], threat)
        WhiteBox(near, generator, twin_batch(chunk.shape)).targeted(_ATTACK.name, _ATTACK.attack, targeted)
        worst.offer(_ATTACK.name, rows, near.examples)
    return worst.examples


def _joined(parts: Sequence[dict[Check, Scores]], check: Check) -> Scores:
    return np.concatenate([part[check] for part in parts])


def _means(parts: Sequence[dict[Check, Scores]]) -> dict[Check, float]:
    return {check: float(_joined(parts, check).mean()) for check in parts[0]}
