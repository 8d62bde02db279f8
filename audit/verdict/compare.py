"""The audit proper: measure models side by side, on a growing sample, until each has a verdict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ...runtime.terms import CheckName, Terms
from ...runtime.verdict import ALPHA, Drop, decide, paired_drop
from ...runtime.words import points
from ..attacks.signs import signs_shown
from ..checks import Results, check_named
from ..checks.check import Collapse, drop_between
from ..models.model import ModelUnderTest, first_alike
from ..result import Judgement
from .classes import ClassList, class_collapses, wiped_out
from .doubts import about_the_gain, about_the_question
from .enough import fewest_for_a_pass, likely_enough

_NAMED = 3
"""How many collapses of one check a verdict names."""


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
    """Judge each model against the first, at each of the `sizes` until all are decided.

    `grow` gives every model's results on a sample of up to that size. A doubt about the reference is one about all.
    """
    (reference, *candidates), alpha, same = models, ALPHA / len(sizes), first_alike(models)

    def look(size: int) -> Comparison:
        results = dict(zip(models, grow(size), strict=True))
        doubts = {model: list(model.doubts) for model in models}
        for model, own in results.items():
            doubts[model] += (sign for rows in own.checks.values() for sign in signs_shown(model.name, rows.signs))
            doubts[model] += about_the_gain(reference, model, results)
        shared = [*about_the_question(results[reference], classes.names, terms), *doubts[reference]]
        judging = partial(judge, results[reference], terms=terms, alpha=alpha, classes=classes)
        judged = {c: judging(results[c], doubts=shared + doubts[c], copy=same[c] is reference) for c in candidates}
        return Comparison(results, judged, doubts, alpha)

    for size in sizes[:-1]:
        found = look(size)
        if all(judgement.final for judgement in found.judgements.values()):
            return found
    return look(sizes[-1])


def judge(
    reference: Results,
    candidate: Results,
    terms: Terms,
    alpha: float,
    doubts: Sequence[str],
    classes: ClassList,
    *,
    copy: bool = False,
) -> Judgement:
    """Give a candidate its verdict, and the reasons if that is no PASS. A `copy` is the reference itself.

    A doubt withholds a PASS. It does not excuse a FAIL, which rests on errors that the engine really made.
    """
    drops = {check: drop_between(reference[check], candidate[check], alpha) for check in terms.judged}
    collapses, labels = list(find_collapses(reference, candidate, classes.names, terms, alpha)), reference.labels
    limit = terms.max_drop
    failures = [
        f"its {terms.score_name(check)} is at least {100 * drop.lower:.1f} points below the reference's, and the limit "
        f"is {100 * limit:g}"
        for check, drop in drops.items()
        if drop.lower > limit
    ]
    for check in terms.judged:
        failures += [each.reason for each in collapses if each.check == check and each.fails_below > limit][:_NAMED]
    questions = []
    if not failures:
        doubts = [*doubts, *classes.doubts(labels)]
        if decide(drops.values(), limit) != "pass":
            questions.append(_too_wide(candidate, drops, limit, alpha))
        elif not copy:
            questions += _faltered(reference, candidate, terms, alpha)
        questions += [f"{c.reason}, and it would take more images to settle that" for c in collapses[:_NAMED]]
        if classes.missing(labels) != classes.missing(classes.in_data):
            questions += filter(None, [classes.gap(labels, len(labels))])
    return Judgement(
        verdict="fail" if failures else "inconclusive" if doubts or questions else "pass",
        drops=drops,
        reasons=tuple(dict.fromkeys([*doubts, *failures, *questions])),
        collapses={each.check: each.fails_below for each in sorted(collapses, key=lambda each: each.fails_below)},
        final=bool(doubts or failures) or not (questions or wiped_out(reference, candidate, terms)),
    )


def find_collapses(
    reference: Results, candidate: Results, classes: Sequence[str], terms: Terms, alpha: float
) -> Iterator[Collapse]:
    """Find the losses that the means hide: in a class, and in whatever parts each check has."""
    yield from class_collapses(reference, candidate, classes, terms, alpha)
    for check in terms.judged:
        yield from check_named(check).collapses(check, reference[check], candidate[check], classes, terms, alpha)


def _too_wide(candidate: Results, drops: dict[CheckName, Drop], limit: float, alpha: float) -> str:
    count, wide = len(candidate.labels), ", ".join(f"{c} {points(d.mean)}" for c, d in drops.items() if d.upper > limit)
    reason = f"{count:,} images cannot show that it lost at most {100 * limit:g} points (measured: {wide})"
    if presumed := max(round((rows.at_best - rows.scores).sum()) for rows in candidate.checks.values()):
        reason += f", with {presumed:,} counted as lost as the attack on its rounding was still closing in"
    if count < (fewest := fewest_for_a_pass(limit, alpha)):
        return f"{reason}; that takes at least {fewest:,}"
    needed = likely_enough(count, drops.values(), limit)
    return f"{reason}; at that drop it would take about {needed:,}" if needed else reason


def _faltered(reference: Results, candidate: Results, terms: Terms, alpha: float) -> Iterator[str]:
    """Hold a PASS to the images on which the attack did not run its course, counted as lost.

    That the attack faltered on the reference too is no excuse: the reference may really withstand it.
    """
    for check in terms.judged:
        if (unsure := candidate[check].unsettled).any():
            at_worst = paired_drop(reference[check].at_best, candidate[check].scores * ~unsure, alpha=alpha)
            if at_worst.upper > terms.max_drop:
                yield f"the attack faltered on {unsure.sum()} images, which may hide a larger drop"
