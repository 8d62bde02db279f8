"""What an audit chose or left out on the user's behalf."""

from collections.abc import Iterator, Mapping

from ..runtime.verdict import Terms
from .budget import FRAGILE, chosen_eps
from .lineup import Lineup
from .options import Options
from .sampling import Sampler
from .subject import Subject
from .tally import WITHIN_REACH, Tally


def notes_on(
    lineup: Lineup, asked: Options, terms: Terms, sample: Sampler, tallies: Mapping[Subject, Tally], resumed: int
) -> Iterator[str]:
    """`terms` are those that `asked` came to, and `resumed` counts the images that an earlier run had measured."""
    yield from lineup.notes
    chosen, reference = terms.eps is not None and asked.terms.eps is None, tallies[lineup.subjects[0]]
    if terms.unattacked == "fragile":
        yield FRAGILE
    elif chosen and terms.norm == "linf" and lineup.trained_eps:
        yield "eps is the one that the model was adversarially trained with; --eps sets another"
    elif chosen:
        yield chosen_eps(reference["adversarial"].mean())
    if terms.eps is not None and terms.pixels != asked.terms.pixels:
        yield "a model takes integers, so every example was kept on the 8-bit grid"
    if lineup.third_party:
        yield "edgeproof did not train this model, so it is for you to keep its training images out of the data"
    if sample.seen:
        yield f"images left out because training or calibration used them: {sample.seen:,}"
    if sample.copies:
        yield f"images left out as copies or near copies of others: {sample.copies.total():,}"
    if asked.samples is not None and sample.taken < asked.samples:
        yield f"the data has only {sample.taken:,} of the {asked.samples:,} images asked for"
    if resumed:
        yield f"resumed: an interrupted run had measured {resumed:,} of the images"
    for subject, tally in tallies.items():
        if tally.mean("worked round"):
            yield f"the attack on {subject.name} showed signs of failing, so slower attacks were added"
        if WITHIN_REACH in tally and (count := tally[WITHIN_REACH].sum()):
            yield f"images counted as lost, since the attack on {subject.name} was still closing in: {count:,}"
