"""The audit proper: measure models side by side, on a growing sample, until each has a verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...runtime.verdict import ALPHA, Check, Drop, Terms, Verdict, decide, paired_drop
from ...runtime.words import points
from ..attacks.signs import UNSETTLING, signs_shown
from ..checks.results import AttackResults, Results, drop_between
from ..models.model import ModelUnderTest
from .classes import ClassList, wiped_out
from .doubts import about_the_gain, about_the_question
from .enough import fewest_for_a_pass, likely_enough

_CLASSES_NAMED = 3


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    drops: dict[Check, Drop]
    reasons: tuple[str, ...]
    final: bool
    """False if more images could still settle it."""


@dataclass(frozen=True)
class Comparison:
    results: dict[ModelUnderTest, Results]
    judgements: dict[ModelUnderTest, Judgement]
    doubts: dict[ModelUnderTest, list[str]]
    alpha: float


def compare(
    models: Sequence[ModelUnderTest],
    grow: Callable[[int], Sequence[Results]],
    terms: Terms,
    sizes: Sequence[int],
    classes: ClassList,
) -> Comparison:
    """`grow` gives every model's results on a sample of up to that size. The first model is the reference.

    A doubt about the reference is one about every candidate.
    """
    (reference, *candidates), alpha = models, ALPHA / len(sizes)

    def look(size: int) -> Comparison:
        results = dict(zip(models, grow(size), strict=True))
        doubts = {model: list(model.doubts) for model in models}
        for model, own in results.items():
            doubts[model] += signs_shown(model.name, own.adversarial.signs if own.adversarial else {})
            doubts[model] += about_the_gain(reference, model, results)
        shared = [*about_the_question(results[reference], classes.names, terms), *doubts[reference]]
        judged = {
            c: judge(results[reference], results[c], terms, alpha, shared + doubts[c], classes) for c in candidates
        }
        return Comparison(results, judged, doubts, alpha)

    for size in sizes[:-1]:
        found = look(size)
        if all(judgement.final for judgement in found.judgements.values()):
            return found
    return look(sizes[-1])


def judge(
    reference: Results, candidate: Results, terms: Terms, alpha: float, doubts: Sequence[str], classes: ClassList
) -> Judgement:
    """A doubt withholds a PASS. It does not excuse a FAIL, which rests on errors that the engine really made."""
    drops: dict[Check, Drop] = {
        check: drop_between(reference[check], candidate[check], alpha) for check in terms.checks
    }
    theirs, ours = reference.adversarial, candidate.adversarial
    verdict, limit = decide(drops.values(), terms.max_drop), f"{100 * terms.max_drop:g}"
    if verdict == "fail":
        reasons = [
            f"its {check} {terms.measure} is at least {100 * drop.lower:.1f} points below the reference's, "
            f"and the limit is {limit}"
            for check, drop in drops.items()
            if drop.lower > terms.max_drop
        ]
    else:
        wide = [f"{check} {points(drop.mean)}" for check, drop in drops.items() if drop.upper > terms.max_drop]
        reason = f"{len(candidate.labels):,} images cannot show that it lost at most {limit} points"
        reasons = [f"{reason} (measured: {', '.join(wide)})"] if wide else []
        if wide and ours and (count := ours.within_reach.sum()):
            reasons[0] += f", with {count:,} counted as lost as the attack on its rounding was still closing in"
        if wide and len(candidate.labels) < (fewest := fewest_for_a_pass(terms.max_drop, alpha)):
            reasons[0] += f"; that takes at least {fewest:,}"
        elif wide and (needed := likely_enough(len(candidate.labels), drops.values(), terms.max_drop)):
            reasons[0] += f"; at that drop it would take about {needed:,}"
    if verdict == "pass" and theirs and ours:
        # Too few to count as a sign, these could still hide a drop: a PASS must hold with all of them lost.
        unsure = _unsettled(ours) & ~_unsettled(theirs)
        at_worst = paired_drop(theirs.at_best, ours.scores * ~unsure, alpha=alpha)
        if at_worst.upper > terms.max_drop:
            verdict = "inconclusive"
            reasons = [f"the attack faltered on {unsure.sum()} images, which may hide a larger drop"]

    labels, losses = reference.labels, list(classes.losses(reference, candidate, terms, alpha))
    if proven := [loss.reason for loss in losses if loss.proven]:
        reasons, verdict = [*reasons * (verdict == "fail"), *proven[:_CLASSES_NAMED]], "fail"
    elif verdict != "fail":
        doubts = [*doubts, *classes.doubts(labels)]
        unsampled = classes.missing(labels) != classes.missing(classes.in_data) and classes.gap(labels, len(labels))
        if questions := [loss.reason for loss in losses[:_CLASSES_NAMED]] + ([unsampled] if unsampled else []):
            reasons, verdict = [*reasons, *questions], "inconclusive"
    settled = verdict == "fail" or (verdict == "pass" and not wiped_out(reference, candidate, terms))
    return Judgement(
        verdict="inconclusive" if doubts and verdict == "pass" else verdict,
        drops=drops,
        reasons=tuple(dict.fromkeys([*doubts, *reasons])),
        final=bool(doubts) or settled,
    )


def _unsettled(attack: AttackResults) -> NDArray[np.bool_]:
    return np.any([attack.signs.get(sign, np.zeros(len(attack.scores))) > 0 for sign in UNSETTLING], axis=0)
