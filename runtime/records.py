"""Verdicts kept in a bundle's `audits/` folder, and the default variant that follows from them."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from .atomic import write_file
from .bundle import AUDITS_FOLDER, Bundle, sha256
from .engines import EngineIdentity
from .errors import InputError, reading
from .images import is_stray
from .manifest import FP32, REFERENCE, VariantName
from .schema import Record, Sha256, parse_versioned
from .verdict import Check, Drop, Terms, Verdict


class AuditRecord(Record):
    """One verdict, bound to the exact files and engine that earned it."""

    format_version: Literal[1] = 1
    created: datetime
    variant: VariantName
    sha256: Sha256
    reference_sha256: Sha256
    engine: EngineIdentity
    terms: Terms
    samples: int
    verdict: Verdict
    reasons: tuple[str, ...]
    drops: dict[Check, Drop]
    latency_ms: float
    fp32_latency_ms: float | None = None
    """None where the audit could not time `fp32` on that engine."""

    @property
    def qualifies(self) -> bool:
        """Whether this is a pass thorough enough to serve by."""
        thorough = self.terms.effort != "quick" and {"clean", "adversarial"} <= set(self.terms.checks)
        return self.verdict == "pass" and thorough

    def as_file(self) -> tuple[str, bytes]:
        """Named by content, so that a later PASS never replaces an earlier FAIL."""
        content = self.model_dump_json(indent=2).encode()
        return f"{AUDITS_FOLDER}/{self.variant}-{sha256(content)[:12]}.json", content

    def outranks(self, passed: "AuditRecord") -> bool:
        """Whether this is a FAIL that shows the pass to be wrong, whatever the effort behind either."""
        ours, theirs = self.terms, passed.terms
        inside = (
            ours.norm == theirs.norm
            and (ours.eps or 0) <= (theirs.eps or 0)
            and ours.pixels in (theirs.pixels, "uint8")
        )
        contradicts = ours == theirs or any(
            drop.lower > theirs.max_drop and check in theirs.checks and (check != "adversarial" or inside)
            for check, drop in self.drops.items()
        )
        return self.verdict == "fail" and self.variant == passed.variant and contradicts


@dataclass(frozen=True)
class Choice:
    variant: str
    reason: str


def write_record(bundle: Bundle, record: AuditRecord) -> None:
    name, content = record.as_file()
    write_file(bundle.folder / name, content)


def read_records(bundle: Bundle, *, skip_damaged: bool = False) -> list[AuditRecord]:
    """The verdicts on the files that the bundle holds now. A damaged one is an error: it may be a FAIL."""
    records = []
    for file in sorted((bundle.folder / AUDITS_FOLDER).glob("*.json")):
        if not is_stray(file):
            with suppress(InputError) if skip_damaged else nullcontext(), reading(file, "an audit record"):
                records.append(parse_versioned(AuditRecord, file.read_bytes(), file))
    hashes = {name: variant.sha256 for name, variant in bundle.manifest.variants.items()}
    return [
        record
        for record in records
        if record.sha256 == hashes.get(record.variant) and record.reference_sha256 == hashes[REFERENCE]
    ]


def contradicted(passed: AuditRecord, records: Iterable[AuditRecord]) -> bool:
    return any(other.engine == passed.engine and other.outranks(passed) for other in records)


def choose_variant(bundle: Bundle, engine: EngineIdentity | None) -> Choice:
    """The fastest variant with a qualifying pass on this engine, else the safe default."""
    records = read_records(bundle)
    local = [record for record in records if record.engine == engine]
    passed = [record for record in local if record.qualifies and not contradicted(record, local)]
    # FP32 arithmetic hardly depends on the engine, so its failure anywhere counts.
    fp32_failed = any(record.variant == FP32 and record.verdict == "fail" for record in records)
    faster = [r for r in passed if fp32_failed or r.latency_ms <= (r.fp32_latency_ms or r.latency_ms)]
    if faster:
        best = min(faster, key=lambda record: record.latency_ms)
        terms = best.terms
        return Choice(
            best.variant,
            f"the fastest to pass an audit here ({terms.in_words}; "
            f"{', '.join(terms.checks)}; at most {100 * terms.max_drop:g} points lost)",
        )
    if fp32_failed:
        return Choice(REFERENCE, f"{FP32} failed an audit")
    if passed:
        return Choice(FP32, f"{passed[0].variant} passed an audit, but is slower here")
    return Choice(FP32, "no variant has passed an audit above quick effort on this engine")
