"""What an audit means for its bundle: saying beforehand whether it will count, and keeping its verdicts there."""

from collections.abc import Iterator

import numpy as np
import torch

from ...datasets import Dataset, Split
from ...runtime import Bundle
from ...runtime.records import SET_TERMS, AuditRecord, Verdicts, interface_digest, keep_record
from ...runtime.terms import BundleTerms, DataSummary, Terms
from ...runtime.verdict import unsaturated
from ...runtime.words import printable
from ..models.model import ModelUnderTest
from ..result import AuditResult
from ..sampling import Chunk


def summarise_data(dataset: Dataset, split: Split, reference: ModelUnderTest, sample: Chunk) -> DataSummary:
    """Describe a sample of a split by a few means and deviations, by which later images are known to be alike."""
    outputs = reference.engine.run(sample.images.numpy(), reference.paths.first if reference.paths else None)
    grey = sample.pixels.mean(axis=3, dtype=np.float32) / 255
    traits = {
        "the reference's accuracy": outputs.argmax(axis=1) == sample.labels.numpy(),
        "the reference's confidence": torch.from_numpy(unsaturated(outputs)).softmax(1).amax(1).nan_to_num().numpy(),
        "brightness": grey.mean(axis=(1, 2)),
        "contrast": grey.std(axis=(1, 2)),
        "fine detail": np.abs(grey - np.roll(grey, 1, axis=2)).mean(axis=(1, 2)),
    }
    if dataset.labelling == "model":
        del traits["the reference's accuracy"]
    figures = {trait: (round(float(each.mean()), 4), round(float(each.std()), 4)) for trait, each in traits.items()}
    return DataSummary(
        name=printable(dataset.name), classes=len(np.unique(split.labels)), images=len(sample), traits=figures
    )


def will_it_count(verdicts: Verdicts, terms: Terms, data: DataSummary, planned: int, fewest: int) -> str:
    """Say what an audit can change in its bundle, if it has up to `planned` images where a PASS takes `fewest`."""
    if (own := verdicts.terms) is None:
        return (
            f"This is the bundle's first audit, so its terms become the bundle's: {terms.as_options}, on images like "
            f"those of {data.name}. A FAIL on them will stand. To try it and keep nothing, give --dry-run."
        )
    if gap := verdicts.shortfalls(terms, data, planned, fewest):
        what = "This audit" if any(own.other_images(terms, data)) else "A PASS of this audit"
        return f"{what} will not count, since {gap}. The bundle's terms are {own.in_words}; {SET_TERMS}."
    if any(BundleTerms(terms=terms, data=None).shortfalls(own.terms, None)):
        failing = (
            "a loss on the bundle's terms" if own.stated else "a loss beyond the bundle's limit, at its eps if any"
        )
        return f"A PASS of this audit will count, and a FAIL if it shows {failing}. Those terms are {own.in_words}."
    return "This audit is on the bundle's terms, so its verdict will count."


def keep_verdicts(bundle: Bundle, result: AuditResult, *, set_terms: bool) -> Iterator[str]:
    """Keep the verdicts that count, and yield the warnings that every output must carry."""
    shared = result.model_dump(include={"terms", "samples", "missing_classes"})
    for candidate in result.candidates:
        own = {"sha256", "engine", "verdict", "reasons", "drops", "collapses", "latency_ms", "fp32_latency_ms"}
        record = AuditRecord(
            **shared | candidate.model_dump(include=own),
            variant=candidate.name,
            reference_sha256=result.reference.sha256,
            interface_sha256=interface_digest(bundle.manifest),
            data=result.data_summary,
            sets_terms=set_terms,
        )
        yield from keep_record(bundle, record)
