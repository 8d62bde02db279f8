"""What an audit chose or left out on the user's behalf."""

from collections.abc import Iterator

from ..attacks.budget import FRAGILE, chosen_eps
from ..models.lineup import Lineup
from ..options import Options
from ..result import AuditResult
from ..sampling import Sampler


def notes_on(result: AuditResult, lineup: Lineup, asked: Options, sample: Sampler, resumed: int) -> Iterator[str]:
    """`resumed` counts the images that an earlier run had measured."""
    yield from lineup.notes
    terms, chosen = result.terms, result.eps is not None and asked.terms.eps is None
    if terms.unattacked == "fragile":
        yield FRAGILE
    elif chosen and terms.norm == "linf" and lineup.trained_eps:
        yield "eps is the one that the model was adversarially trained with; --eps sets another"
    elif chosen:
        yield chosen_eps(result.reference.robust or 0)
    if terms.eps is not None and terms.pixels != asked.terms.pixels:
        yield "a model takes integers, so every example was kept on the 8-bit grid"
    if lineup.third_party and terms.model_labelled:
        yield "with no labels, nothing shows that the model is fed as its makers meant: check a few of its answers"
    if lineup.third_party:
        yield "edgeproof did not train this model, so it is for you to keep its training images out of the data"
    if sample.seen:
        yield f"images left out because training or calibration used them: {sample.seen:,}"
    if sample.copies:
        yield f"images left out as copies or near copies of others: {sample.copies.total():,}"
    if asked.samples is not None and sample.taken < asked.samples:
        yield f"the data has only {sample.taken:,} images to audit, where --samples would take {asked.samples:,}"
    if resumed:
        yield f"resumed: an interrupted run had measured {resumed:,} of the images"
    for model in result.models:
        if "workaround" in model.after:
            yield f"the attack on {model.name} showed signs of failing, so slower attacks were added"
        if count := model.within_reach:
            yield f"images counted as lost, since the attack on {model.name} was still closing in: {count:,}"
    for model in result.slower_than_fp32:
        yield (
            f"{model.name} is slower than fp32 here ({model.latency_ms:.2f} ms against {result.fp32_latency_ms:.2f} "
            f"for one image), so it is not served in its place"
        )
