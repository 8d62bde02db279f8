"""Verdicts kept in a bundle's `audits/` folder, and the default variant that follows from them."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from .atomic import write_file
from .bundle import AUDITS_FOLDER, Bundle, sha256
from .engines import BACKENDS, Backend, EngineIdentity, find_backend, named_backend
from .errors import InputError, reading
from .images import is_stray
from .manifest import FP32, REFERENCE, Manifest, VariantName
from .schema import Record, Sha256, parse_versioned
from .verdict import Check, Drop, Terms, Verdict

__all__ = [
    "METHOD", "AuditRecord", "choose_variant", "interface_digest", "read_records",
    "standing_failure", "write_record",
]  # fmt: skip

METHOD = 2
"""Raised when the audit finds what it used to miss. Method 1 did not attack a file's rounding."""


class AuditRecord(Record):
    """One verdict, bound to the exact files and engine that earned it."""

    format_version: Literal[1, 2] = 1
    created: datetime
    method: int = 1
    variant: VariantName
    sha256: Sha256
    reference_sha256: Sha256
    interface_sha256: Sha256 | None = None
    """See `interface_digest`. Method 1 kept none."""
    engine: EngineIdentity
    terms: Terms
    samples: int
    missing_classes: tuple[str, ...] = ()
    verdict: Verdict
    reasons: tuple[str, ...]
    drops: dict[Check, Drop]
    latency_ms: float
    fp32_latency_ms: float | None = None
    """None where the audit could not time `fp32` on that engine."""

    @property
    def as_failure(self) -> str:
        return (
            f"{self.variant} failed an audit on {self.created:%Y-%m-%d} ({self.terms.in_words}, with a limit of "
            f"{100 * self.terms.max_drop:g} points), and a FAIL stands until the file changes"
        )

    def as_unkept(self, bundle: Bundle, error: OSError) -> str:
        """The warning for a record that could not be written."""
        effect = "it may still serve that variant by default" if self.verdict == "fail" else "it does not count there"
        return (
            f"the {self.verdict.upper()} of {self.variant} could not be kept in {bundle.folder} ({error.strerror}), "
            f"so {effect}: run this again once the folder can be written"
        )

    def as_file(self) -> tuple[str, bytes]:
        """Named by content, so that a later PASS never replaces an earlier FAIL."""
        content = self.model_dump_json(indent=2).encode()
        return f"{AUDITS_FOLDER}/{self.variant}-{sha256(content)[:12]}.json", content


@dataclass(frozen=True)
class Choice:
    variant: str
    reason: str
    latency_ms: float | None = None
    """As audited, if it has a pass."""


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


def interface_digest(manifest: Manifest) -> str:
    """Of all that decides an answer besides the files: how images are prepared, paths drawn and outputs named."""
    fields = manifest.model_dump(mode="json", include={"input", "classes", "paths"}, exclude_defaults=True)
    return sha256(json.dumps(fields, sort_keys=True).encode())


def standing_failure(variant: str, records: Sequence[AuditRecord]) -> AuditRecord | None:
    """On any terms and any engine, since a weaker audit or an upgrade must not hide it."""
    return next((record for record in records if record.variant == variant and record.verdict == "fail"), None)


def choose_variant(bundle: Bundle, engine: EngineIdentity | None) -> Choice:
    """The fastest variant with a pass that counts on this engine, else the safe one and what keeps the others out."""
    records = sorted(
        read_records(bundle), key=lambda r: (r.engine == engine, r.verdict == "pass", r.created.timestamp())
    )
    judged = [(record, _obstacle(record, records, bundle, engine)) for record in records]
    fallback = standing_failure(FP32, records)
    variant, reasons, latency = (REFERENCE, [fallback.as_failure], None) if fallback else (FP32, [], None)
    if passes := [record for record, obstacle in judged if obstacle is None]:
        latency, variant = min((record.latency_ms, record.variant) for record in passes)
        widest = max((r for r in passes if r.variant == variant), key=lambda r: (len(r.terms.checks), r.terms.eps or 0))
        reasons = [
            f"the fastest to pass an audit here, within {100 * widest.terms.max_drop:g} points; that covers "
            f"{widest.terms.coverage(widest.missing_classes)}"
        ]
    if variant in (FP32, REFERENCE):
        passing = {FP32, *(record.variant for record in passes)}
        reasons += {r.variant: obstacle for r, obstacle in judged if obstacle and r.variant not in passing}.values()
    return Choice(variant, "; ".join(reasons) or "no faster variant has been audited", latency)


def choose_engine(bundle: Bundle, name: str | None) -> tuple[type[Backend], Choice]:
    """The fastest pair of backend and variant with a pass that counts here, unless a backend is named."""
    usual, passed = find_backend(name), {r.engine.backend for r in read_records(bundle) if r.verdict == "pass"}
    others = () if named_backend(name) else (BACKENDS[each] for each in BACKENDS if each in passed - {usual.name})
    pairs = [(each, choose_variant(bundle, each.identity())) for each in (usual, *others) if not each.obstacle()]
    return min(pairs, key=lambda pair: math.inf if pair[1].latency_ms is None else pair[1].latency_ms)


def _obstacle(
    record: AuditRecord, records: Sequence[AuditRecord], bundle: Bundle, engine: EngineIdentity | None
) -> str | None:
    """Why this record does not make its variant the default."""
    name, again = record.variant, f"run `edgeproof audit` on {bundle.folder} again"
    if failure := standing_failure(name, records):
        return failure.as_failure
    if record.verdict != "pass":
        return f"the audit of {name} was inconclusive"
    if record.method < METHOD and (bundle.variant(name).precision != "fp32" or record.terms.eps is None):
        missed = "attack it" if bundle.variant(name).precision == "fp32" else "attack its rounding"
        return f"{name} passed the audit of an earlier edgeproof, which did not {missed}: {again}"
    if record.interface_sha256 not in (None, interface_digest(bundle.manifest)):
        return f"the PASS of {name} is void, since the manifest's classes, input or paths have changed: {again}"
    if engine and (judge := BACKENDS.get(record.engine.backend)) and (cause := judge.obstacle()):
        return f"{name} passed on another engine, {judge.name}, which does not run here ({cause})"
    if record.engine != engine:
        return f"{name} passed on another engine, the {record.engine}: {again} with this one"
    if record.terms.effort == "quick":
        return f"{name} passed only a quick audit: {again} at standard effort"
    if record.latency_ms > (record.fp32_latency_ms or record.latency_ms) and not standing_failure(FP32, records):
        return f"{name} passed an audit, but is slower here"
    return None
