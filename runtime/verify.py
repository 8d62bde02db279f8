"""Replaying an audit's evidence on another engine, without torch. It can fail a variant, or carry its PASS over."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .bundle import Bundle
from .carrying import Carrying, carry
from .device import connected
from .engines import Engine, EngineIdentity, Logits
from .errors import InputError
from .evidence import RecordedAudit, read_audit, read_pieces, read_rows, rows_at_once
from .images import Batch
from .manifest import FP32, REFERENCE
from .progress import Progress, Remark, silent, unheard
from .records import COPY_AUDITS, AuditRecord, keep_record
from .sameness import Differences
from .terms import ON_LABELS, CheckName, Terms
from .timing import time_engines
from .verdict import Drop, decide, paired_drop, scores_of

__all__ = ["VerifyResult", "verify"]

Outcome = Literal["consistent", "fail"]

_LABELS = "clean" + ON_LABELS


@dataclass(frozen=True)
class Replay:
    name: str
    verdict: Outcome
    clean: float
    replayed: float | None
    """The accuracy on each image's worst recorded example. A direct attack may find less."""
    drops: dict[CheckName, Drop]
    carried: bool
    """Whether its PASS counts on this engine, which computes the same function as the audited one."""
    differences: Differences | None
    """From the audited engine's logits, if it passed there."""


@dataclass(frozen=True)
class VerifyResult:
    verdict: Outcome
    samples: int
    terms: Terms
    engine: EngineIdentity
    reference: dict[CheckName, float]
    """Its accuracies, as the audit recorded them."""
    variants: tuple[Replay, ...]
    notes: tuple[str, ...]
    command: str
    """That of an audit of this engine, on the same terms."""


def verify(
    bundle: str | os.PathLike[str],
    *,
    evidence: str | os.PathLike[str],
    variants: Sequence[str] = (),
    backend: str | None = None,
    on: str | None = None,
    progress: Progress = silent,
    remark: Remark = unheard,
) -> VerifyResult:
    """Replay an audit's evidence on each variant that the backend deploys, or on `variants`, here or behind `on`.

    The bundle keeps any FAIL, and that audit's PASS for an engine that computes the same function.
    """
    opened, file = Bundle.open(bundle), Path(evidence)
    audited = read_audit(file)
    if audited.reference.sha256 != opened.variant(REFERENCE).sha256:
        raise InputError(f"{file} is the evidence of another model: its reference is not that of {opened.folder}")
    recorded = {"clean": "clean"} if audited.terms.eps is None else {"clean": "clean", "adversarial": "robust"}
    size = (audited.samples, 1 + len(audited.candidates))
    reference = {check: np.concatenate([*read_rows(file, name, size, 1024)])[:, 0] for check, name in recorded.items()}
    if not all(((scores >= 0) & (scores <= 1)).all() for scores in reference.values()):
        raise InputError(f"{file} is damaged: its scores are not from 0 to 1")
    if audited.terms.multi_label:
        reference[_LABELS] = np.ones(audited.samples)

    with connected(on, remark) as machine:
        kind = opened.backend_for(variants, backend, machine)
        replays, notes = [], list(opened.notes if variants else opened.left_out_by(kind))
        held = [name for name in opened.deployed_by(kind) if name != REFERENCE]
        if len(held) > 1 and not opened.graph_file(FP32).exists():  # A device that is short of flash may leave it out.
            held.remove(FP32)
        for name in variants or held:
            engine = opened.open_engine(name, kind)
            scores = _replay(opened, name, engine, file, audited, progress)
            drops = {check: paired_drop(reference[check], scores[check]) for check in reference}
            if failed := decide(drops.values(), audited.terms.max_drop) == "fail":
                notes += keep_record(opened, _failure(opened, name, engine, audited, drops))
            found = Carrying() if failed else carry(opened, name, kind, engine, file, audited)
            replayed = float(scores["adversarial"].mean()) if "adversarial" in reference else None
            outcome, clean = "fail" if failed else "consistent", float(scores["clean"].mean())
            replays.append(Replay(name, outcome, clean, replayed, drops, found.carried, found.differences))
            notes += found.notes
        identity = kind.identity()
    notes += [COPY_AUDITS] * (on is not None)
    options = f"--samples {audited.samples} --backend {kind.name}"
    return VerifyResult(
        verdict="fail" if any(replay.verdict == "fail" for replay in replays) else "consistent",
        samples=audited.samples,
        terms=audited.terms,
        engine=identity,
        reference={check: float(scores.mean()) for check, scores in reference.items()},
        variants=tuple(replays),
        notes=tuple(notes),
        command=audited.terms.as_command(opened.folder, "DATA", options),
    )


def _replay(
    bundle: Bundle, name: str, engine: Engine, file: Path, audited: RecordedAudit, progress: Progress
) -> dict[CheckName, NDArray[np.float64]]:
    paths, rng, names = bundle.paths_of(name), np.random.default_rng(0), [row.name for row in audited.candidates]

    def run(images: Batch) -> Logits:
        return engine.run_each(images, np.array([paths.draw(rng) for _ in images])) if paths else engine.run(images)

    shape, count, found = bundle.manifest.input, audited.samples, defaultdict[CheckName, list[NDArray[Any]]](list)
    sizes = {"labels": (), **({"decisions": (engine.classes,)} if audited.terms.multi_label else {})}
    truths = (read_rows(file, array, (count, *size), rows_at_once(shape)) for array, size in sizes.items())
    for stacks, labels, *decisions in zip(read_pieces(file, audited, shape), *truths, strict=True):
        progress(f"replaying on {name}", rows_at_once(shape) * len(found["clean"]), count)
        logits = list(map(run, stacks))
        scores = [scores_of(each, labels) for each in logits]
        # The worst of several draws would count a random model's bad luck, so only its own example counts.
        own = scores[min(len(scores) - 1, 2 + names.index(name) if name in names else 1)]
        found["clean"].append(scores[0])
        found["adversarial"].append(own if paths else np.min(scores, axis=0))
        if decisions:
            found[_LABELS].append(scores_of(logits[0], decisions[0] > 0))
    return {check: np.concatenate(parts) for check, parts in found.items()}


def _failure(
    bundle: Bundle, name: str, engine: Engine, audited: RecordedAudit, drops: dict[CheckName, Drop]
) -> AuditRecord:
    return AuditRecord(
        variant=name,
        sha256=bundle.variant(name).sha256,
        reference_sha256=audited.reference.sha256,
        engine=engine.runs_on,
        terms=audited.terms,
        data=audited.data_summary,
        samples=audited.samples,
        verdict="fail",
        reasons=("it lost more than the limit on the replayed evidence of an audit",),
        drops=drops,
        latency_ms=time_engines([(engine, bundle.paths_of(name), 1)], bundle.manifest.input)[0].median_ms,
    )
