"""Carrying a variant's PASS over to another engine that computes the same function."""

from dataclasses import dataclass
from pathlib import Path

from .bundle import Bundle
from .engines import Backend, Engine
from .evidence import RecordedAudit, has_array, logits_name, read_pieces, read_rows, rows_at_once
from .manifest import FP32
from .records import AuditRecord, Verdicts, keep_record, read_records
from .sameness import COPIES, Differences, responses
from .timing import time_engines


@dataclass(frozen=True)
class Carrying:
    carried: bool = False
    """Whether the PASS of the evidence's audit counts on this engine."""
    differences: Differences | None = None
    notes: tuple[str, ...] = ()


def carry(
    bundle: Bundle, name: str, backend: type[Backend], engine: Engine, file: Path, audited: RecordedAudit
) -> Carrying:
    """Compare an engine with the one on which a variant passed, and keep that PASS for it if they are the same."""
    records = read_records(bundle, skip_damaged=True)
    passes = [record for record in records if (record.variant, record.verdict) == (name, "pass")]
    if name == FP32 or not passes or name not in bundle.deployed_by(backend):
        return Carrying()
    own = [record for record in passes if _comes_from(record, audited)]
    if not own or not has_array(file, logits_name(name)):
        why = "this evidence has no logits to compare" if own else "this is not the evidence of its audit"
        return Carrying(notes=(f"the PASS of {name} cannot carry over, since {why}",))

    earned, found = own[0], _compared(bundle, name, engine, file, audited)
    room = earned.terms.max_drop - max(earned.drops[check].upper for check in earned.terms.judged)
    record = next((each for each in own if each.engine == engine.runs_on), None)
    if objection := found.objection(room):
        if record:  # It has the name of an engine that passed, as after a rebuild, but is not that engine.
            revoked = {"verdict": "inconclusive", "revokes": True, "reasons": (objection,), "sets_terms": False}
            warnings = keep_record(bundle, record.model_copy(update=revoked))
            return Carrying(
                False, found, (f"the PASS of {name} no longer holds on this engine: {objection}", *warnings)
            )
        judge = earned.carried_from or earned.engine
        return Carrying(False, found, (f"the PASS of {name} on the {judge} does not carry over: {objection}",))
    if record is None:
        record = _for_this_engine(bundle, earned, backend, engine)
        if warnings := tuple(keep_record(bundle, record)):
            return Carrying(False, found, warnings)
    obstacle = Verdicts(bundle, records).obstacle(record, engine.runs_on)
    return Carrying(obstacle is None, found, (obstacle,) if obstacle else ())


def _comes_from(record: AuditRecord, audited: RecordedAudit) -> bool:
    rows = ((row.name, row.sha256, row.engine or audited.engine, row.drops) for row in audited.candidates)
    is_listed = (record.variant, record.sha256, record.carried_from or record.engine, record.drops) in rows
    return is_listed and (record.terms, record.samples) == (audited.terms, audited.samples)


def _compared(bundle: Bundle, name: str, engine: Engine, file: Path, audited: RecordedAudit) -> Differences:
    shape, column = bundle.manifest.input, 2 + [row.name for row in audited.candidates].index(name)
    pieces = ([stacks[0], *stacks[column : column + 1]] for stacks in read_pieces(file, audited, shape))
    size = (audited.samples, 1 + (audited.terms.eps is not None), COPIES, engine.classes)
    theirs = read_rows(file, logits_name(name), size, rows_at_once(shape))
    pairs = zip(theirs, responses(engine, bundle.paths_of(name), shape, pieces), strict=True)
    return Differences.between(pairs, multi_label=audited.terms.multi_label)


def _for_this_engine(bundle: Bundle, earned: AuditRecord, backend: type[Backend], engine: Engine) -> AuditRecord:
    """It keeps the audit's date, since the order of the records matters and a device's clock may be wrong."""
    engines = {earned.variant: engine}
    if bundle.graph_file(FP32).exists() and not bundle.manifest.fp32_is_last_resort:
        engines[FP32] = bundle.open_engine(FP32, backend)
    cases = [(each, bundle.paths_of(name), 1) for name, each in engines.items()]
    times = time_engines(cases, bundle.manifest.input, reported=True)
    latency, fp32_latency, *_ = (*(each.median_ms for each in times), None)
    facts = {"engine": engine.runs_on, "carried_from": earned.carried_from or earned.engine, "sets_terms": False}
    return earned.model_copy(update=facts | {"latency_ms": latency, "fp32_latency_ms": fp32_latency})
