"""The audit proper: measure models side by side, on a growing sample, until each has a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..runtime.progress import Progress
from ..runtime.verdict import ALPHA, Check, Drop, Terms, Verdict, decide, paired_drop
from . import doubts
from .measure import Tally, measure
from .sampling import Sampler
from .subject import Subject


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    drops: dict[Check, Drop]
    reasons: tuple[str, ...]
    final: bool
    """False if more images could still settle it."""


@dataclass(frozen=True)
class Comparison:
    tallies: dict[Subject, Tally]
    judgements: dict[Subject, Judgement]
    alpha: float


def compare(
    reference: Subject,
    candidates: Sequence[Subject],
    sampler: Sampler,
    terms: Terms,
    *,
    sizes: Sequence[int],
    batch: int,
    known_doubts: Mapping[Subject, Sequence[str]],
    generator: torch.Generator,
    progress: Progress,
) -> Comparison:
    """A doubt about the reference, known beforehand or found here, is one about every candidate."""
    tallies = {subject: Tally() for subject in (reference, *candidates)}
    alpha = ALPHA / len(sizes)
    judgements: dict[Subject, Judgement] = {}
    for size in sizes:
        progress("auditing", sampler.taken, size)
        while drawn := sampler.take(min(batch, size - sampler.taken)):
            measure(tallies, *drawn, checks=terms.checks, eps=terms.eps, generator=generator)
            progress("auditing", sampler.taken, size)

        found = {subject: list(known_doubts.get(subject, ())) for subject in tallies}
        found[reference] += doubts.about_the_question(tallies[reference], terms, reference.engine.classes)
        if terms.eps is not None:
            for subject, tally in tallies.items():
                found[subject] += doubts.about_the_attack(subject.name, tally)
        judgements = {
            candidate: judge(tallies[reference], tallies[candidate], terms, alpha, found[reference] + found[candidate])
            for candidate in candidates
        }
        if all(judgement.final for judgement in judgements.values()):
            break
    return Comparison(tallies, judgements, alpha)


def judge(reference: Tally, candidate: Tally, terms: Terms, alpha: float, doubts: Sequence[str]) -> Judgement:
    """A doubt withholds a PASS. It does not excuse a FAIL, which rests on errors that the engine really made."""
    drops: dict[Check, Drop] = {
        check: paired_drop(reference[check], candidate[check], alpha=alpha) for check in terms.checks
    }
    verdict, limit = decide(drops.values(), terms.max_drop), f"{100 * terms.max_drop:g}"
    if verdict == "fail":
        reasons = [
            f"its {check} accuracy is at least {100 * drop.lower:.1f} points below the reference's, "
            f"and the limit is {limit}"
            for check, drop in drops.items()
            if drop.lower > terms.max_drop
        ]
    else:
        reasons = [
            f"{len(candidate['clean']):,} images cannot show that its {check} drop is within {limit} points"
            for check, drop in drops.items()
            if drop.upper > terms.max_drop
        ]
    return Judgement(
        verdict="inconclusive" if doubts and verdict == "pass" else verdict,
        drops=drops,
        reasons=tuple(dict.fromkeys([*doubts, *reasons])),
        final=bool(doubts) or verdict != "inconclusive",
    )
