"""The audit's checks, shortened, on training images that a search set aside. It predicts whether a graph would pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from ..graph import exact_arithmetic
from ..perturb import margin
from ..runtime.engines import Logits
from ..runtime.images import to_batch
from ..runtime.terms import ON_LABELS, CheckName
from ..runtime.verdict import ALPHA, Drop, decide, paired_drop, unsaturated
from .attacks import budget
from .checks import Results, check_named, measure
from .checks.check import Job
from .models.model import ModelUnderTest, Scores
from .options import Options
from .sampling import Sampler, chunk_size
from .verdict.compare import find_collapses

_ATTACKED_CHUNKS = 4
_FEWEST_ATTACKED = 200


@dataclass(frozen=True)
class Screening:
    images: int
    accuracies: dict[CheckName, float]
    drops: dict[CheckName, Drop]
    kept: bool
    collapse: str | None = None
    """The loss in one class or corruption for which it was rejected."""


class Screen:
    @exact_arithmetic()
    def __init__(
        self,
        reference: ModelUnderTest,
        sample: Sampler,
        classes: Sequence[str],
        asked: Options,
        trained_eps: float | None,
        audited: int,
    ) -> None:
        """Settle the attack and its eps, and measure the reference. The audit will have `audited` images."""
        self.reference, self.audited, self._classes, self._asked = reference, audited, classes, asked
        chunks, self._values = list(sample.again().chunks(chunk_size(sample.shape))), math.prod(sample.shape.chw)
        known_eps = trained_eps if asked.terms.norm == "linf" else None
        options = budget.with_known_eps(replace(asked, screening=True), reference, sample, known_eps)
        if chose_eps := options.attacked and options.terms.eps is None:
            options = options.with_terms(eps=budget.halving_eps(reference, chunks[0], options))
        if options.attacked:
            chunks = chunks[: max(_ATTACKED_CHUNKS, math.ceil(_FEWEST_ATTACKED / chunk_size(sample.shape)))]
        self.options, self._chose_eps = options, chose_eps
        self._parts = [_Part(Job([reference], chunk, options)) for chunk in chunks]
        self.images, means = sum(map(len, chunks)), Results.joined([part.results for part in self._parts]).means
        self.accuracies = {check: means[check] for check in means if check in options.terms.judged}
        """The reference's."""

    @property
    def eps_for_audit(self) -> float | None:
        """The audit's eps. At the smallest it is None, and the audit finds whether anything can be lost."""
        smallest = budget.is_smallest(self.options.threat, self._values)
        return None if self._asked.attack_is_optional and smallest else self.options.terms.eps

    @property
    def obstacle(self) -> str | None:
        """Why nothing could pass."""
        if not self.options.attacked:
            return None
        robust, small = self.accuracies["adversarial"], budget.about_the_eps(self.options.threat, self._values)
        return next(small, budget.too_little(robust) if robust < budget.LEAST_TO_LOSE and self.eps_for_audit else None)

    def notes(self, *, audit_follows: bool) -> Iterator[str]:
        if self._chose_eps:
            yield f"on the search's images, {budget.chosen_eps(self.accuracies['adversarial'])}"
        if self.obstacle:
            yield f"there was no search, since nothing could pass: {self.obstacle}"
        if self.options.terms.unattacked == "fragile" and not audit_follows:
            yield budget.FRAGILE

    @exact_arithmetic()
    def __call__(self, model: ModelUnderTest, *, retrained: bool = False) -> Screening:
        """Measure a graph a chunk at a time, until it has plainly failed or the images end.

        A `retrained` graph has lost what the reference knows of these images by heart, so their labels overstate its
        drop. It gets the smaller of that drop and the one that the reference's probabilities suggest.
        """
        terms, found, expected = self.options.terms, list[Sequence[Results]](), list[dict[CheckName, Scores]]()

        def look(part: _Part) -> Screening:
            found.append(measure(replace(part.job, models=[self.reference, model]), part.results))
            expected.append(part.expected_drops(model) if retrained and not terms.model_labelled else {})
            theirs, ours = map(Results.joined, zip(*found, strict=True))
            drops, likely_bounds = dict[CheckName, Drop](), []
            for check in terms.judged:
                lost = theirs[check].scores - check_named(check).credited(theirs[check], ours[check], ALPHA).scores
                suggested = np.concatenate([each[check] for each in expected]) if check in expected[0] else lost
                drops[check] = _at_most(paired_drop(lost, 0), float(suggested.mean()))
                # The audit has one chance, so the screen allows for having been lucky by a standard error. A retrained
                # graph needs no such room: these images are hard on it, and a larger one is audited before it.
                luck = 0 if retrained else len(lost) ** -0.5
                likely_bounds.append(drops[check].mean + lost.std() * (luck + self._margin))
            collapses = find_collapses(theirs, ours, self._classes, terms, ALPHA)
            last = part is self._parts[-1]
            collapse = next((c.reason for c in collapses if c.fails_below > terms.max_drop or (last and c.gross)), None)
            kept = collapse is None and all(bound <= terms.max_drop for bound in likely_bounds)
            return Screening(len(ours.labels), {check: ours.means[check] for check in drops}, drops, kept, collapse)

        for part in self._parts[:-1]:
            if (so_far := look(part)).collapse or decide(so_far.drops.values(), terms.max_drop) == "fail":
                return so_far
        return look(self._parts[-1])

    def could_keep(self, differing: float) -> bool:
        """Tell whether the audit could pass a graph that loses nothing, but differs on that share of the images."""
        return differing**0.5 * self._margin <= self.options.terms.max_drop

    def disturbance(self, model: ModelUnderTest, exact: ModelUnderTest) -> float:
        """Measure how far two models' margins differ on the first chunk's images, which takes no attack of its own."""
        part, path = self._parts[0], exact.draw_path()
        examples = (rows.examples for rows in part.results.checks.values() if rows.examples is not None)
        sets = [*(sets[0] for sets in part.images.values()), *(torch.tensor(x).permute(0, 3, 1, 2) for x in examples)]
        images, labels = torch.cat(sets), part.job.chunk.labels.repeat(len(sets))
        labels = exact.decisions(images) if self.options.terms.multi_label else labels
        outputs = (torch.from_numpy(each.engine.run(images.numpy(), path)) for each in (model, exact))
        ours, theirs = (margin(each, labels) for each in outputs)
        return float((ours - theirs).abs().mean().nan_to_num(math.inf))

    @property
    def _margin(self) -> float:
        """How far the audit's bound is above its mean, in standard deviations of one image's drop."""
        return NormalDist().inv_cdf(1 - ALPHA) * self.audited**-0.5


class _Part:
    """One chunk, with what the reference made of it."""

    def __init__(self, job: Job) -> None:
        self.job, (self.results,) = job, measure(job)

    @property
    def images(self) -> dict[CheckName, list[Tensor]]:
        """The versions of the chunk that all models share, for each check that has some."""
        checks = (check for check in self.results.checks if not check.endswith(ON_LABELS))
        found = {c: [torch.from_numpy(to_batch(x)) for x in check_named(c).images(self.job)] for c in checks}
        return {check: sets for check, sets in found.items() if sets}

    def expected_drops(self, model: ModelUnderTest) -> dict[CheckName, Scores]:
        """Estimate what a model's other answers cost, if the reference's probabilities are right."""
        rows, drops = np.arange(len(self.job.chunk)), {}
        for check, sets in self.images.items():
            pairs = zip(self._probabilities[check], map(model.answers, sets), strict=True)
            drops[check] = np.mean([p.max(axis=1) - p[rows, answers] for p, answers in pairs], axis=0)
        return drops

    @cached_property
    def _probabilities(self) -> dict[CheckName, list[Logits]]:
        run = self.job.models[0].engine.run
        return {c: [softmax(unsaturated(run(x.numpy())), axis=1) for x in sets] for c, sets in self.images.items()}


def _at_most(drop: Drop, mean: float) -> Drop:
    excess = max(0, drop.mean - mean)
    return Drop(mean=drop.mean - excess, lower=drop.lower - excess, upper=drop.upper - excess)
