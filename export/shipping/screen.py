"""The audit's checks, shortened, on held-out training images. It predicts whether a graph would pass the audit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...audit.corruption import corrupted_copies
from ...audit.efforts import PLANS, SHORT_ROUNDING
from ...audit.measure import twin_batch
from ...audit.options import Options
from ...audit.rounding import attack_rounding
from ...audit.sampling import Chunk
from ...audit.subject import Scores, Subject
from ...audit.whitebox import WhiteBox
from ...audit.worst import Worst
from ...perturb import Threat, margin
from ...runtime.verdict import ALPHA, Check, Drop, decide, paired_drop

_ATTACK = PLANS["standard"]
_COPIES = 2
_NEAREST = 0.06

_Scored = dict[Check, Scores]


@dataclass(frozen=True)
class Screening:
    images: int
    accuracies: dict[Check, float]
    drops: dict[Check, Drop]
    kept: bool


class Screen:
    def __init__(self, reference: Subject, chunks: Sequence[Chunk], options: Options, audited: int) -> None:
        """`audited` is the number of images that the audit will have."""
        self._max_drop, self._audited = options.terms.max_drop, audited
        self._parts = [_Part(reference, chunk, options) for chunk in chunks]
        self.images = sum(map(len, chunks))
        self.reference = _means([part.scores for part in self._parts])

    def __call__(self, subject: Subject) -> Screening:
        """It stops at the first chunk by which the graph has plainly failed."""
        theirs, ours = [], []
        pairs: dict[Check, tuple[Scores, Scores]] = {}
        drops: dict[Check, Drop] = {}
        for part in self._parts:
            for scored, more in zip((theirs, ours), part.compare(subject), strict=True):
                scored.append(more)
            pairs = {check: (_joined(theirs, check), _joined(ours, check)) for check in self.reference}
            drops = {check: paired_drop(*pair) for check, pair in pairs.items()}
            if decide(drops.values(), self._max_drop) == "fail":
                break
        kept = all(self._likely_bound(a - b) <= self._max_drop for a, b in pairs.values())
        return Screening(sum(len(part.chunk) for part in self._parts[: len(ours)]), _means(ours), drops, kept)

    def disturbance(self, subject: Subject, exact: Subject) -> float:
        """How far two models' margins differ on adversarial and corrupted images. It needs no attack of its own."""
        part, path = self._parts[0], exact.draw_paths(1)[0]
        sets = [part.examples, *part.corrupted[:1]]
        images, labels = torch.cat(sets).numpy(), part.chunk.labels.repeat(len(sets))
        ours, theirs = (margin(torch.from_numpy(s.engine.run(images, path)), labels) for s in (subject, exact))
        return float((ours - theirs).abs().mean().nan_to_num(math.inf))

    def _likely_bound(self, drops: Scores) -> float:
        """The audit has one chance, so this is its upper bound if the screen has been lucky by a standard error."""
        spread = drops.std()
        return drops.mean() + spread * (len(drops) ** -0.5 + NormalDist().inv_cdf(1 - ALPHA) * self._audited**-0.5)


class _Part:
    """One chunk, with what the reference made of it."""

    def __init__(self, reference: Subject, chunk: Chunk, options: Options) -> None:
        self.chunk, self._reference, self._options = chunk, reference, options
        copies = range(_COPIES * ("corruption" in options.terms.checks))
        self.corrupted = [corrupted_copies(chunk.pixels, np.random.default_rng([n, *chunk.indices])) for n in copies]
        self.examples = _attack(reference, chunk, options.threat, [])[0] if options.attacked else chunk.images
        self.scores = self._score(reference, self.examples)

    def compare(self, subject: Subject) -> tuple[_Scored, _Scored]:
        """The reference's scores and the subject's. As in the audit, each also meets the other's examples."""
        if subject.sha256 == self._reference.sha256:
            return self.scores, self.scores
        if not self._options.attacked:
            return self.scores, self._score(subject, self.examples)
        chunk, threat = self.chunk, self._options.threat
        examples, at_risk = _attack(subject, chunk, threat, [self.examples])
        ours, theirs = self._score(subject, examples), self.scores["adversarial"].copy()
        ours["adversarial"] *= ~at_risk
        # Not chosen by the reference's own scores: a random one would have only its lucky ones drawn again.
        if len(rows := torch.from_numpy(np.flatnonzero(ours["adversarial"] < 1))):
            worst = Worst(self._reference, chunk.images[rows], chunk.labels[rows], threat)
            for found in (self.examples, examples):
                worst.offer("transfer", torch.arange(len(rows)), found[rows])
            theirs[rows.numpy()] = self._reference.score(worst.examples, worst.labels)
        return {**self.scores, "adversarial": theirs}, ours

    def _score(self, subject: Subject, examples: Tensor) -> _Scored:
        labels, checks, scores = self.chunk.labels, self._options.terms.checks, _Scored()
        if "clean" in checks:
            scores["clean"] = subject.score(self.chunk.images, labels, rounds=2)
        if "adversarial" in checks:
            scores["adversarial"] = subject.score(examples, labels)
        if "corruption" in checks:
            scores["corruption"] = np.mean([subject.score(copy, labels, rounds=1) for copy in self.corrupted], axis=0)
        return scores


def _attack(
    subject: Subject, chunk: Chunk, threat: Threat, borrowed: Sequence[Tensor]
) -> tuple[Tensor, NDArray[np.bool_]]:
    """Each image's worst example, and where the audit would likely count it as lost though that example fails.

    These are a `standard` audit's gradient attacks, the targeted ones only on the images nearest to breaking, and a
    `quick` audit's attack on the rounding.
    """
    worst, generator = Worst(subject, chunk.images, chunk.labels, threat), torch.Generator().manual_seed(0)
    batch = twin_batch(chunk.shape)
    for examples in borrowed:
        worst.offer("transfer", torch.arange(len(chunk)), examples)
    # The long rounds cost a random model most of its time, for a few images.
    untargeted, targeted = (rounds[: 2 if subject.paths else None] for rounds in (_ATTACK.untargeted, _ATTACK.targeted))
    WhiteBox(worst, generator, batch).untargeted(_ATTACK.name, _ATTACK.attack, untargeted, worst.standing())
    if len(rows := worst.standing()):
        rows = rows[worst.margins[rows.numpy()].argsort()[: math.ceil(_NEAREST * len(chunk))]]
        near = Worst(subject, chunk.images[rows], chunk.labels[rows], threat)
        WhiteBox(near, generator, batch).targeted(_ATTACK.name, _ATTACK.attack, targeted)
        worst.offer(_ATTACK.name, rows, near.examples)
    if not subject.rounds:
        return worst.examples, np.zeros(len(chunk), bool)
    left = attack_rounding(worst, SHORT_ROUNDING, borrowed, generator, batch)
    return worst.examples, left.within_reach | left.saved_by_rounding


def _joined(parts: Sequence[_Scored], check: Check) -> Scores:
    return np.concatenate([part[check] for part in parts])


def _means(parts: Sequence[_Scored]) -> dict[Check, float]:
    return {check: float(_joined(parts, check).mean()) for check in parts[0]}
