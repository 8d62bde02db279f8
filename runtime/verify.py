"""Replaying an audit's evidence on this machine's engine, without torch. It can fail a variant, but not pass one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .bundle import Bundle
from .engines import Engine, EngineIdentity, Logits
from .errors import InputError
from .evidence import RecordedAudit, read_audit, read_rows
from .images import Batch, batches
from .manifest import REFERENCE
from .probes import probe_images
from .progress import Progress, silent
from .records import AuditRecord, write_record
from .verdict import Check, Drop, Terms, decide, is_right, paired_drop

__all__ = ["VerifyResult", "verify"]

Outcome = Literal["consistent", "fail"]

_PIXELS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Replay:
    name: str
    verdict: Outcome
    clean: float
    replayed: float | None
    """The accuracy on each image's worst recorded example. A direct attack may find less."""
    drops: dict[Check, Drop]


@dataclass(frozen=True)
class VerifyResult:
    verdict: Outcome
    samples: int
    terms: Terms
    engine: EngineIdentity
    reference: dict[Check, float]
    """Its accuracies, as the audit recorded them."""
    variants: tuple[Replay, ...]
    notes: tuple[str, ...]


def verify(
    bundle: str | os.PathLike[str],
    *,
    evidence: str | os.PathLike[str],
    variants: Sequence[str] = (),
    backend: str | None = None,
    progress: Progress = silent,
) -> VerifyResult:
    """By default, every variant that this backend deploys, audited or not. A FAIL is kept in the bundle."""
    opened, file = Bundle.open(bundle), Path(evidence)
    kind = opened.backend_for(variants, backend)
    audited = read_audit(file)
    if audited.reference.sha256 != opened.variant(REFERENCE).sha256:
        raise InputError(f"{file} is the evidence of another model: its reference is not that of {opened.folder}")
    recorded = {"clean": "clean"} if audited.terms.eps is None else {"clean": "clean", "adversarial": "robust"}
    size = (audited.samples, 1 + len(audited.candidates))
    reference: dict[Check, NDArray[np.float64]] = {
        "clean" if check == "clean" else "adversarial": np.concatenate(list(read_rows(file, name, size, 1024)))[:, 0]
        for check, name in recorded.items()
    }
    if not all(((scores >= 0) & (scores <= 1)).all() for scores in reference.values()):
        raise InputError(f"{file} is damaged: its scores are not from 0 to 1")

    replays, notes = [], list(opened.notes if variants else opened.left_out_by(kind))
    for name in variants or [name for name in opened.deployed_by(kind) if name != REFERENCE]:
        engine = opened.open_engine(name, kind)
        scores = _replay(opened, name, engine, file, audited, progress)
        drops: dict[Check, Drop] = {check: paired_drop(reference[check], scores[check]) for check in reference}
        failed = decide(drops.values(), audited.terms.max_drop) == "fail"
        replayed = float(scores["adversarial"].mean()) if "adversarial" in reference else None
        replays.append(Replay(name, "fail" if failed else "consistent", float(scores["clean"].mean()), replayed, drops))
        if failed:
            record = _failure(opened, name, engine, audited, drops)
            try:
                write_record(opened, record)
            except OSError as error:  # A bundle may be read-only, or its disk full.
                notes.append(record.as_unkept(opened, error))
    verdict = "fail" if any(replay.verdict == "fail" for replay in replays) else "consistent"
    accuracies: dict[Check, float] = {check: float(scores.mean()) for check, scores in reference.items()}
    return VerifyResult(
        verdict, audited.samples, audited.terms, kind.identity(), accuracies, tuple(replays), tuple(notes)
    )


def _replay(
    bundle: Bundle, name: str, engine: Engine, file: Path, audited: RecordedAudit, progress: Progress
) -> dict[Check, NDArray[np.float64]]:
    paths, rng, names = bundle.paths_of(name), np.random.default_rng(0), [row.name for row in audited.candidates]

    def run(images: Batch) -> Logits:
        return np.concatenate([engine.run(x[None], paths.draw(rng)) for x in images]) if paths else engine.run(images)

    shape, count, models = bundle.manifest.input, audited.samples, 1 + len(audited.candidates)
    rows = max(1, _PIXELS_AT_ONCE // (shape.height * shape.width))
    columns = [read_rows(file, "labels", (count,), rows), read_rows(file, "images", (count, *shape.hwc), rows)]
    if audited.terms.eps is not None:
        columns.append(read_rows(file, "examples", (count, models, *shape.hwc), rows))
    clean, worst = [], []
    for labels, images, *examples in zip(*columns, strict=True):
        progress(f"replaying on {name}", rows * len(clean), count)
        stacks = [images, *(stack for part in examples for stack in part.swapaxes(0, 1))]
        scores = [is_right(run(next(batches(stack, shape, rows))), labels) for stack in stacks]
        clean.append(scores[0])
        # The worst of several draws would count a random model's bad luck, so only its own example counts.
        own = scores[-models:][1 + names.index(name) if name in names and examples else 0]
        worst.append(own if paths else np.min(scores, axis=0))
    return {"clean": np.concatenate(clean), "adversarial": np.concatenate(worst)}


def _failure(
    bundle: Bundle, name: str, engine: Engine, audited: RecordedAudit, drops: dict[Check, Drop]
) -> AuditRecord:
    paths = bundle.paths_of(name)
    return AuditRecord(
        format_version=audited.format_version,
        created=datetime.now(timezone.utc),
        variant=name,
        sha256=bundle.variant(name).sha256,
        reference_sha256=audited.reference.sha256,
        engine=engine.runs_on,
        terms=audited.terms,
        samples=audited.samples,
        verdict="fail",
        reasons=("it lost more than the limit on the replayed evidence of an audit",),
        drops=drops,
        latency_ms=engine.latency_ms(probe_images(bundle.manifest.input)[:1], paths.first if paths else None),
    )
