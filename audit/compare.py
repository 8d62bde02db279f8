"""The audit proper: measure models side by side, on a growing sample, until each has a verdict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..runtime.verdict import ALPHA, Check, Drop, Terms, Verdict, decide, paired_drop
from ..runtime.words import points
from .classes import ClassList, wiped_out
from .doubts import about_the_attack, about_the_gain, about_the_question, unsettled_images
from .subject import Subject
from .tally import WITHIN_REACH, Tally, Values, drop_between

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
    tallies: dict[Subject, Tally]
    judgements: dict[Subject, Judgement]
    doubts: dict[Subject, list[str]]
    alpha: float


def compare(
    subjects: Sequence[Subject],
    grow: Callable[[int], Iterable[Sequence[Values]]],
    terms: Terms,
    sizes: Sequence[int],
    classes: ClassList,
) -> Comparison:
    """`grow` measures every subject on further chunks, up to a sample size. The first subject is the reference.

    A doubt about the reference is one about every candidate.
    """
    reference, *candidates = subjects
    tallies, alpha = {subject: Tally() for subject in subjects}, ALPHA / len(sizes)
    judgements: dict[Subject, Judgement] = {}
    found: dict[Subject, list[str]] = {}
    for size in sizes:
        for measured in grow(size):
            for (subject, tally), values in zip(tallies.items(), measured, strict=True):
                tally.add(values)
                subject.suspect = any(about_the_attack(subject.name, tally))
        found = {s: [*s.doubts, *about_the_attack(s.name, tally)] for s, tally in tallies.items()}
        for candidate in candidates:
            found[candidate] += about_the_gain(reference, candidate, tallies)
        shared = [*about_the_question(tallies[reference], terms, len(classes.names)), *found[reference]]
        judgements = {
            c: judge(tallies[reference], tallies[c], terms, alpha, shared + found[c], classes) for c in candidates
        }
        if all(judgement.final for judgement in judgements.values()):
            break
    return Comparison(tallies, judgements, found, alpha)


def judge(
    reference: Tally, candidate: Tally, terms: Terms, alpha: float, doubts: Sequence[str], classes: ClassList
) -> Judgement:
    """A doubt withholds a PASS. It does not excuse a FAIL, which rests on errors that the engine really made."""
    drops: dict[Check, Drop] = {check: drop_between(reference, candidate, check, alpha) for check in terms.checks}
    verdict, limit = decide(drops.values(), terms.max_drop), f"{100 * terms.max_drop:g}"
    if verdict == "fail":
        reasons = [
            f"its {check} accuracy is at least {100 * drop.lower:.1f} points below the reference's, "
            f"and the limit is {limit}"
            for check, drop in drops.items()
            if drop.lower > terms.max_drop
        ]
    else:
        wide = [f"{check} {points(drop.mean)}" for check, drop in drops.items() if drop.upper > terms.max_drop]
        reason = f"{len(candidate['clean']):,} images cannot show that it lost at most {limit} points"
        reasons = [f"{reason} (measured: {', '.join(wide)})"] if wide else []
        if wide and WITHIN_REACH in candidate and (count := candidate[WITHIN_REACH].sum()):
            reasons[0] += f", with {count:,} counted as lost as the attack on its rounding was still closing in"
    if verdict == "pass" and "adversarial" in drops:
        # Too few to count as a sign, these could still hide a drop: a PASS must hold with all of them lost.
        unsure = unsettled_images(candidate) & ~unsettled_images(reference)
        at_worst = paired_drop(reference.at_best("adversarial"), candidate["adversarial"] * ~unsure, alpha=alpha)
        if at_worst.upper > terms.max_drop:
            verdict = "inconclusive"
            reasons = [f"the attack faltered on {unsure.sum()} images, which may hide a larger drop"]

    labels, losses = reference["label"], list(classes.losses(reference, candidate, terms, alpha))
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
