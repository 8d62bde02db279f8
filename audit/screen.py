"""The audit's checks, shortened, on held-out training images. It predicts whether a graph would pass the audit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..graph import exact_arithmetic, twin_batch
from ..perturb import Threat, margin
from ..runtime.verdict import ALPHA, Check, Drop, decide, paired_drop
from .attacks import budget
from .attacks.efforts import PLANS, SHORT_ROUNDING
from .attacks.gradients import GradientAttacks
from .attacks.rounding import attack_rounding
from .attacks.worst import WorstExamples
from .checks.corruption import corrupted_copies
from .models.model import ModelUnderTest, Scores, unsaturated
from .options import Options
from .sampling import Chunk, Sampler, chunk_size

_ATTACK = PLANS["standard"]
_COPIES = 2
_ATTACKED_CHUNKS = 4
_FEWEST_ATTACKED = 200
_NEAREST = 0.06

_Scored = dict[Check, Scores]


@dataclass(frozen=True)
class Screening:
    images: int
    accuracies: dict[Check, float]
    drops: dict[Check, Drop]
    kept: bool


@dataclass(frozen=True)
class Screen:
    reference: ModelUnderTest
    options: Options
    """With their terms settled."""
    asked: Options
    trained_eps: float | None
    audited: int
    """The number of images that the audit will have."""
    parts: Sequence["_Part"]
    retrained: bool = False
    """Whether its graphs were trained so long that they lost what the reference knows of these images by heart."""

    @classmethod
    @exact_arithmetic()
    def of(
        cls, reference: ModelUnderTest, sample: Sampler, asked: Options, trained_eps: float | None, audited: int
    ) -> "Screen":
        """Finds whether the adversarial check applies to the reference and at which eps, and measures it."""
        chunks = list(sample.again().chunks(chunk_size(sample.shape)))
        options = budget.with_known_eps(asked, reference, sample, trained_eps)
        if options.attacked and options.terms.eps is None:
            options = options.with_terms(eps=budget.halving_eps(reference, chunks[0], options.threat))
        if options.attacked:
            chunks = chunks[: max(_ATTACKED_CHUNKS, math.ceil(_FEWEST_ATTACKED / chunk_size(sample.shape)))]
        return cls(reference, options, asked, trained_eps, audited, [_Part.of(reference, c, options) for c in chunks])

    @property
    def images(self) -> int:
        return sum(len(part.chunk) for part in self.parts)

    @property
    def accuracies(self) -> dict[Check, float]:
        """The reference's."""
        return _means([part.scores for part in self.parts])

    @property
    def eps_for_audit(self) -> float | None:
        """At the smallest eps, the audit finds for itself whether the test images leave anything to lose."""
        smallest = budget.is_smallest(self.options.threat, self.parts[0].chunk.pixels[0].size)
        return None if self.asked.attack_is_optional and smallest else self.options.terms.eps

    @property
    def obstacle(self) -> str | None:
        """Why nothing could pass."""
        if not self.options.attacked:
            return None
        robust, small = (
            self.accuracies["adversarial"],
            budget.about_the_eps(self.options.threat, self.parts[0].chunk.pixels[0].size),
        )
        return next(small, budget.too_little(robust) if robust < budget.LEAST_TO_LOSE and self.eps_for_audit else None)

    def notes(self, *, audit_follows: bool) -> Iterator[str]:
        terms = self.options.terms
        if terms.eps and not self.asked.terms.eps and not (self.trained_eps and terms.norm == "linf"):
            yield f"on the search's images, {budget.chosen_eps(self.accuracies['adversarial'])}"
        if self.obstacle:
            yield f"there was no search, since nothing could pass: {self.obstacle}"
        if terms.unattacked == "fragile" and not audit_follows:
            yield budget.FRAGILE

    @exact_arithmetic()
    def __call__(self, model: ModelUnderTest) -> Screening:
        """It stops at the first chunk by which the graph has plainly failed."""
        theirs, ours, expected = [], [], []
        pairs: dict[Check, tuple[Scores, Scores]] = {}
        drops: dict[Check, Drop] = {}
        for part in self.parts:
            for scored, more in zip((theirs, ours), part.compare(model), strict=True):
                scored.append(more)
            pairs = {check: (_joined(theirs, check), _joined(ours, check)) for check in part.scores}
            drops = {check: paired_drop(*pair) for check, pair in pairs.items()}
            if self.retrained and not self.options.terms.model_labelled:
                expected.append(part.expected_drops(model))
                drops |= {check: _at_most(drops[check], mean) for check, mean in _means(expected).items()}
            if decide(drops.values(), self.options.terms.max_drop) == "fail":
                break
        kept = all(self._likely_bound(drops[c], a - b) <= self.options.terms.max_drop for c, (a, b) in pairs.items())
        return Screening(sum(len(part.chunk) for part in self.parts[: len(ours)]), _means(ours), drops, kept)

    def could_keep(self, differing: float) -> bool:
        """Whether the audit could pass a graph that loses nothing, but scores otherwise on that share of images."""
        return differing**0.5 * self._audit_margin <= self.options.terms.max_drop

    def disturbance(self, model: ModelUnderTest, exact: ModelUnderTest) -> float:
        """How far two models' margins differ on adversarial and corrupted images. It needs no attack of its own."""
        part, path = self.parts[0], exact.draw_path()
        sets = [part.examples, *(copy.images for copy in part.copies[:1])]
        images, labels = torch.cat(sets).numpy(), part.chunk.labels.repeat(len(sets))
        ours, theirs = (margin(torch.from_numpy(s.engine.run(images, path)), labels) for s in (model, exact))
        return float((ours - theirs).abs().mean().nan_to_num(math.inf))

    def _likely_bound(self, drop: Drop, differences: Scores) -> float:
        """The audit has one chance, so this is its upper bound if the screen has been lucky by a standard error.

        A retrained graph needs no such room: these images are hard on it, and a larger one is audited before it.
        """
        luck = 0 if self.retrained else len(differences) ** -0.5
        return drop.mean + differences.std() * (luck + self._audit_margin)

    @property
    def _audit_margin(self) -> float:
        """How far the audit's bound is above its mean, in standard deviations of one image's drop."""
        return NormalDist().inv_cdf(1 - ALPHA) * self.audited**-0.5


@dataclass(frozen=True)
class _Part:
    """One chunk, with what the reference made of it."""

    reference: ModelUnderTest
    chunk: Chunk
    options: Options
    copies: Sequence[Chunk]
    """The corrupted ones."""
    attacked: Tensor | None
    scores: _Scored

    @classmethod
    def of(cls, reference: ModelUnderTest, chunk: Chunk, options: Options) -> "_Part":
        count = _COPIES * ("corruption" in options.terms.checks)
        rngs = (np.random.default_rng([n, *chunk.indices]) for n in range(count))
        copies = [replace(chunk, pixels=corrupted_copies(chunk.pixels, rng)) for rng in rngs]
        attacked = _attack(reference, chunk, options.threat, [])[0] if options.attacked else None
        part = cls(reference, chunk, options, copies, attacked, {})
        return replace(part, scores=part._score(reference, part.examples))

    @property
    def examples(self) -> Tensor:
        return self.chunk.images if self.attacked is None else self.attacked

    def compare(self, model: ModelUnderTest) -> tuple[_Scored, _Scored]:
        """The reference's scores and the model's. As in the audit, each also meets the other's examples."""
        if model.sha256 == self.reference.sha256:
            return self.scores, self.scores
        if not self.options.attacked:
            return self.scores, self._score(model, self.examples)
        chunk, threat = self.chunk, self.options.threat
        examples, at_risk = _attack(model, chunk, threat, [self.examples])
        ours, theirs = self._score(model, examples), self.scores["adversarial"].copy()
        ours["adversarial"] *= ~at_risk
        # Not chosen by the reference's own scores: a random one would have only its lucky ones drawn again.
        if len(rows := torch.from_numpy(np.flatnonzero(ours["adversarial"] < 1))):
            worst = WorstExamples(self.reference, chunk.images[rows], chunk.labels[rows], threat)
            for found in (self.examples, examples):
                worst.offer("transfer", torch.arange(len(rows)), found[rows])
            theirs[rows.numpy()] = self.reference.score(worst.examples, worst.labels)
        return {**self.scores, "adversarial": theirs}, ours

    def expected_drops(self, model: ModelUnderTest) -> _Scored:
        """What its other answers cost if the reference's probabilities are right. Labels flatter the reference."""
        drops = _Scored()
        for check, sets in self._chances.items():
            rows = np.arange(len(self.chunk))
            drops[check] = np.mean([p.max(axis=1) - p[rows, model.answers(each.images)] for each, p in sets], axis=0)
        return drops

    @cached_property
    def _chances(self) -> dict[Check, list[tuple[Chunk, NDArray[np.float32]]]]:
        """The clean and the corrupted images, with the reference's probabilities for them."""

        def chances(chunk: Chunk) -> NDArray[np.float32]:
            return unsaturated(self.reference.engine.run(chunk.images.numpy())).softmax(dim=1).numpy()

        sets: dict[Check, Sequence[Chunk]] = {"clean": [self.chunk], "corruption": self.copies}
        return {check: [(each, chances(each)) for each in sets[check]] for check in sets if check in self.scores}

    def _score(self, model: ModelUnderTest, examples: Tensor) -> _Scored:
        labels, checks, scores = self.chunk.labels, self.options.terms.checks, _Scored()
        if "clean" in checks:
            scores["clean"] = model.score(self.chunk.images, labels, rounds=2)
        if "adversarial" in checks:
            scores["adversarial"] = model.score(examples, labels)
        if "corruption" in checks:
            scores["corruption"] = np.mean([model.score(copy.images, labels, rounds=1) for copy in self.copies], axis=0)
        return scores


def _attack(
    model: ModelUnderTest, chunk: Chunk, threat: Threat, borrowed: Sequence[Tensor]
) -> tuple[Tensor, NDArray[np.bool_]]:
    """Each image's worst example, and where the audit would likely count it as lost though that example fails.

    These are a `standard` audit's gradient attacks, the targeted ones only on the images nearest to breaking, and a
    `quick` audit's attack on the rounding.
    """
    worst, generator = WorstExamples(model, chunk.images, chunk.labels, threat), torch.Generator().manual_seed(0)
    batch = twin_batch(chunk.shape)
    for examples in borrowed:
        worst.offer("transfer", torch.arange(len(chunk)), examples)
    # The long rounds cost a random model most of its time, for a few images.
    plan = _ATTACK.shortened(2) if model.paths else _ATTACK
    GradientAttacks.on(worst, generator, batch).untargeted(plan, worst.standing())
    if len(rows := worst.standing()):
        rows = rows[worst.margins[rows.numpy()].argsort()[: math.ceil(_NEAREST * len(chunk))]]
        near = WorstExamples(model, chunk.images[rows], chunk.labels[rows], threat)
        GradientAttacks.on(near, generator, batch).targeted(plan, plan.name)
        worst.offer(_ATTACK.name, rows, near.examples)
    if not model.rounds:
        return worst.examples, np.zeros(len(chunk), bool)
    left = attack_rounding(worst, SHORT_ROUNDING, borrowed, generator, batch)
    return worst.examples, left.within_reach | left.saved_by_rounding


def _at_most(drop: Drop, mean: float) -> Drop:
    excess = max(0, drop.mean - mean)
    return Drop(mean=drop.mean - excess, lower=drop.lower - excess, upper=drop.upper - excess)


def _joined(parts: Sequence[_Scored], check: Check) -> Scores:
    return np.concatenate([part[check] for part in parts])


def _means(parts: Sequence[_Scored]) -> dict[Check, float]:
    return {check: float(_joined(parts, check).mean()) for check in parts[0]}
