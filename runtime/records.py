"""Verdicts kept in a bundle's `audits/` folder, and the default variant that follows from them."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from typing import Literal

from pydantic import Field

from .atomic import write_file
from .bundle import AUDITS_FOLDER, Bundle, sha256
from .engines import BACKENDS, Backend, EngineIdentity, find_backend, named_backend
from .errors import InputError, reading
from .images import is_stray
from .manifest import FP32, REFERENCE, Manifest, VariantName
from .migrations import parse_versioned
from .schema import Record, Sha256
from .terms import BundleTerms, CheckName, DataSummary, Terms
from .verdict import Drop, Verdict

__all__ = [
    "COPY_AUDITS", "METHOD", "SET_TERMS", "AuditRecord", "Verdicts", "choose_variant", "interface_digest",
    "keep_record", "read_records",
]  # fmt: skip

METHOD = 3
"""Raised, with a migration that marks the passes which it outdates, when the audit finds what it used to miss."""
SET_TERMS = "--set-terms makes an audit's terms the bundle's"
COPY_AUDITS = f"only this copy of the bundle gets the verdicts: copy its {AUDITS_FOLDER}/ into the device's"

_LAST = (True, math.inf)


class AuditRecord(Record):
    """One verdict, bound to the exact files and engine that earned it."""

    format_version: Literal[1, 2, 3] = 3
    created: datetime = Field(default_factory=lambda: datetime.now(timezone.utc))
    method: int = METHOD
    outdated: str | None = Field(default=None, exclude=True)
    """The fault of an earlier method on which a PASS may have rested."""
    on_any_terms: bool = Field(default=False, exclude=True)
    """Whether a FAIL stands whatever the terms of the first audit, as one does that is older than bundles' terms."""
    variant: VariantName
    sha256: Sha256
    reference_sha256: Sha256
    interface_sha256: Sha256 | None = None
    """See `interface_digest`."""
    engine: EngineIdentity
    terms: Terms
    data: DataSummary | None = None
    sets_terms: bool = False
    samples: int
    missing_classes: tuple[str, ...] = ()
    verdict: Verdict
    reasons: tuple[str, ...]
    drops: dict[CheckName, Drop]
    collapses: dict[CheckName, float] = Field(default_factory=dict)
    """For each check in which a class or a corruption seems to have collapsed, the limit below which that is a FAIL."""
    latency_ms: float
    fp32_latency_ms: float | None = None
    """None where the audit could not time `fp32` on that engine, or `fp32` is the bundle's last resort."""
    carried_from: EngineIdentity | None = None
    """Set for a PASS that was earned on that engine, and that `verify` found to hold on this one."""
    revokes: bool = False
    """Whether `verify` found that the engine has changed since the PASS that has this variant, engine and date."""

    @property
    def fails_below(self) -> dict[CheckName, float]:
        """The limit below which each check is a FAIL. A FAIL that does not show its cause fails them all."""
        limits = {check: max(drop.lower, self.collapses.get(check, -1)) for check, drop in self.drops.items()}
        shown = any(limits.get(check, -1) > self.terms.max_drop for check in self.terms.judged)
        return limits if shown else dict.fromkeys(self.terms.judged, math.nextafter(self.terms.max_drop, 1))

    @property
    def as_failure(self) -> str:
        data = f" on {self.data.name}" if self.data else ""
        return (
            f"{self.variant} failed an audit{data} on {self.created:%Y-%m-%d} ({self.terms.in_words}, with a limit of "
            f"{100 * self.terms.max_drop:g} points), and a FAIL stands until the file or the bundle's terms change"
        )

    def as_file(self) -> tuple[str, bytes]:
        """Give its file's name and content. The name follows from the content, so no PASS replaces a FAIL."""
        content = self.model_dump_json(indent=2).encode()
        return f"{AUDITS_FOLDER}/{self.variant}-{sha256(content)[:12]}.json", content


@dataclass(frozen=True)
class Choice:
    variant: str
    reason: str
    rank: tuple[bool, float] = _LAST
    """The lowest is served: whether it is a last resort, and its audited latency."""


@dataclass(frozen=True)
class Verdicts:
    """A bundle's records, oldest first, and what they decide."""

    bundle: Bundle
    records: Sequence[AuditRecord]

    @cached_property
    def terms(self) -> BundleTerms | None:
        """The terms that the user set last, or else those of the bundle's `ship`, or else of its first audit."""
        found, first = self.bundle.manifest.terms, next(iter(self._since_the_terms), None)
        if first and (first.sets_terms or not found):
            terms = first.terms.with_attack(first.terms) if first.terms.unattacked == "identical" else first.terms
            found = BundleTerms(terms=terms, data=first.data, stated=first.sets_terms)
        # An attack whose eps was left open gets the first that an audit took, unless that found nothing to lose.
        for like in (record.terms for record in self._since_the_terms):
            is_open = found and found.terms.eps is None and "adversarial" in found.terms.checks
            if found and is_open and (like.eps or like.unattacked == "fragile"):
                terms = found.terms.with_attack(like) if like.eps else found.terms.without_attack("fragile")
                found = found.model_copy(update={"terms": terms})
        return found

    @property
    def _since_the_terms(self) -> Sequence[AuditRecord]:
        return self.records[max((place for place, record in enumerate(self.records) if record.sets_terms), default=0) :]

    def stands(self, record: AuditRecord) -> bool:
        """Tell whether a record is a FAIL on the bundle's terms. The engine plays no part, so no upgrade hides one."""
        if record.verdict != "fail" or (own := self.terms) is None:
            return False
        stands_anyway = record.on_any_terms and not own.stated
        return stands_anyway or own.is_failed_by(record.terms, record.data, record.fails_below)

    def failure(self, variant: str) -> AuditRecord | None:
        return next((record for record in self.records if record.variant == variant and self.stands(record)), None)

    def fewest_images(self, variant: str, engine: EngineIdentity) -> int:
        """Count the images of an audit that could not bound a loss. A PASS on fewer would be a second chance."""
        same = (record for record in self._since_the_terms if (record.variant, record.engine) == (variant, engine))
        if not (largest := max(same, key=lambda record: record.samples, default=None)) or not self.terms:
            return 0
        own = self.terms.terms
        wide = any(drop.upper > own.max_drop for check, drop in largest.drops.items() if check in own.judged)
        return largest.samples if largest.verdict == "inconclusive" and (wide or largest.collapses) else 0

    def shortfalls(self, terms: Terms, data: DataSummary | None, samples: int = 0, fewest: int = 0) -> str:
        """Say why a PASS on these terms would not count, if it has `samples` images where it takes `fewest`."""
        gaps = list(self.terms.shortfalls(terms, data)) if self.terms else []
        if samples < fewest and not gaps:
            return f"it has fewer images than the inconclusive audit on {fewest:,}"
        return ", and ".join(gaps)

    def obstacle(self, record: AuditRecord, engine: EngineIdentity | None) -> str | None:
        """Say why a record does not make its variant the default on `engine`."""
        name, manifest = record.variant, self.bundle.manifest
        again = f"run `edgeproof audit` on {self.bundle.folder} again"
        if failure := self.failure(name):
            return failure.as_failure
        alike = (each for each in self.records if (each.variant, each.engine) == (name, record.engine))
        if any(each.revokes and each.created == record.created for each in alike):
            return f"the PASS of {name} is void, since `edgeproof verify` found that its engine has changed: {again}"
        if record.verdict != "pass":
            return f"the audit of {name} was {'inconclusive' if record.verdict != 'fail' else 'on other terms'}"
        if record.outdated:
            return f"{name} passed the audit of an earlier edgeproof, which {record.outdated}: {again}"
        if record.terms.multi_label != (manifest.activation == "sigmoid"):
            return f"the audit of {name} did not read its scores as a {manifest.activation} does: {again}"
        if record.interface_sha256 != interface_digest(manifest):
            return f"the PASS of {name} is void, since the manifest's classes, input or paths have changed: {again}"
        if self.terms and (gap := self.shortfalls(record.terms, record.data)):
            return f"the PASS of {name} is not on the bundle's terms, since {gap}: {again} with {self.terms.in_words}"
        if record.engine != engine:
            if engine and (judge := BACKENDS.get(record.engine.backend)) and (cause := judge.obstacle()):
                return f"{name} passed on another engine, {judge.name}, which does not run here ({cause})"
            return (
                f"{name} passed on another engine, the {record.engine}: `edgeproof verify` carries the PASS over if "
                f"this one computes the same, and otherwise {again}, with --on if this machine is a device"
            )
        if record.terms.effort == "quick":
            return f"{name} passed only a quick audit: {again} at standard effort"
        if record.latency_ms > (record.fp32_latency_ms or record.latency_ms) and not self.failure(FP32):
            return f"{name} passed an audit, but is slower here"
        return None


def read_records(bundle: Bundle, *, skip_damaged: bool = False) -> list[AuditRecord]:
    """Read the verdicts on the bundle's present files, oldest first. A damaged one is an error: it may be a FAIL."""
    records, hashes = [], {name: variant.sha256 for name, variant in bundle.manifest.variants.items()}
    for file in sorted((bundle.folder / AUDITS_FOLDER).glob("*.json")):
        if not is_stray(file):
            with suppress(InputError) if skip_damaged else nullcontext(), reading(file, "an audit record"):
                records.append(parse_versioned(AuditRecord, file.read_bytes(), file))
    present = (r for r in records if (r.sha256, r.reference_sha256) == (hashes.get(r.variant), hashes[REFERENCE]))
    return sorted(present, key=lambda record: record.created.timestamp())


def write_record(bundle: Bundle, record: AuditRecord) -> None:
    name, content = record.as_file()
    write_file(bundle.folder / name, content)


def keep_record(bundle: Bundle, record: AuditRecord) -> Iterator[str]:
    """Write a verdict into its bundle if it counts there, and yield a warning wherever the bundle won't follow it."""
    name, verdict = record.variant, f"the {record.verdict.upper()} of {record.variant}"
    if Bundle.open(bundle.folder).manifest != bundle.manifest:
        yield f"{bundle.folder} was replaced meanwhile, so {verdict} is not about what it holds now"
        return
    earlier = read_records(bundle, skip_damaged=True)
    before, after = Verdicts(bundle, [] if record.sets_terms else earlier), Verdicts(bundle, [*earlier, record])
    if record.verdict == "fail":
        gap = "" if after.stands(record) else "it does not show a loss on the bundle's terms"
    else:
        gap = after.shortfalls(record.terms, record.data, record.samples, before.fewest_images(name, record.engine))
        if failure := after.failure(name):
            yield f"{failure.as_failure}, so it will not be served by default"
    if gap:
        yield f"{verdict} does not change what the bundle serves, since {gap}; {SET_TERMS}"
        return
    try:
        write_record(bundle, record)
    except OSError as error:  # A bundle may be read-only, or its disk full.
        effect = "it may still serve that variant by default" if record.verdict == "fail" else "it does not count there"
        yield (
            f"{verdict} could not be kept in {bundle.folder} ({error.strerror}), so {effect}: run this again once the "
            f"folder can be written"
        )


def interface_digest(manifest: Manifest) -> str:
    """Hash what decides an answer besides the files: how images are prepared, paths drawn and outputs named."""
    fields = manifest.model_dump(mode="json", include={"input", "classes", "paths"}, exclude_defaults=True)
    return sha256(json.dumps(fields, sort_keys=True).encode())


def choose_variant(bundle: Bundle, engine: EngineIdentity | None) -> Choice:
    """Choose the fastest variant with a pass that counts on `engine`. Otherwise give the safe one, and the reasons."""
    verdicts = Verdicts(bundle, read_records(bundle))
    records = sorted(verdicts.records, key=lambda record: (record.engine == engine, record.verdict == "pass"))
    judged, fallback = [(record, verdicts.obstacle(record, engine)) for record in records], verdicts.failure(FP32)
    variant, reasons, rank = (REFERENCE, [fallback.as_failure], _LAST) if fallback else (FP32, [], _LAST)
    if passes := [record for record, obstacle in judged if obstacle is None]:
        spared = FP32 if bundle.manifest.fp32_is_last_resort else None
        rank, variant = min(((record.variant == spared, record.latency_ms), record.variant) for record in passes)
        widest = max((r for r in passes if r.variant == variant), key=lambda r: (len(r.terms.checks), r.terms.eps or 0))
        where = f"on the {widest.carried_from}, which computes the same as this one" if widest.carried_from else "here"
        reasons = [
            f"the fastest to pass an audit {where}, within {100 * widest.terms.max_drop:g} points; that covers "
            f"{widest.terms.coverage(widest.missing_classes)}"
        ]
    if variant in (FP32, REFERENCE):
        passing = {FP32, *(record.variant for record in passes)}
        reasons += {r.variant: obstacle for r, obstacle in judged if obstacle and r.variant not in passing}.values()
    return Choice(variant, "; ".join(reasons) or "no faster variant has been audited", rank)


def choose_engine(bundle: Bundle, name: str | None) -> tuple[type[Backend], Choice]:
    """Choose the fastest pair of backend and variant with a pass that counts here, unless a backend is named."""
    usual, passed = find_backend(name), {r.engine.backend for r in read_records(bundle) if r.verdict == "pass"}
    others = () if named_backend(name) else (BACKENDS[each] for each in BACKENDS if each in passed - {usual.name})
    pairs = [(each, choose_variant(bundle, each.identity())) for each in (usual, *others) if not each.obstacle()]
    return min(pairs, key=lambda pair: pair[1].rank)
