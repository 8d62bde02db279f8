"""Replaying an audit's evidence on this machine's engine, without torch. It can fail a variant, but not pass one."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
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
from .progress import Progress, silent
from .records import AuditRecord, keep_record
from .terms import ON_LABELS, CheckName, Terms
from .timing import time_engines
from .verdict import Drop, decide, paired_drop, scores_of

__all__ = ["VerifyResult", "verify"]

Outcome = Literal["consistent", "fail"]

_PIXELS_AT_ONCE = 2**18
_LABELS = "clean" + ON_LABELS


@dataclass(frozen=True)
class Replay:
    name: str
    verdict: Outcome
    clean: float
    replayed: float | None
    """The accuracy on each image's worst recorded example. A direct attack may find less."""
    drops: dict[CheckName, Drop]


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


def verify(
    bundle: str | os.PathLike[str],
    *,
    evidence: str | os.PathLike[str],
    variants: Sequence[str] = (),
    backend: str | None = None,
    progress: Progress = silent,
) -> VerifyResult:
    """Replay an audit's evidence on each variant that the backend deploys, or on `variants`, and keep any FAIL."""
    opened, file = Bundle.open(bundle), Path(evidence)
    kind, audited = opened.backend_for(variants, backend), read_audit(file)
    if audited.reference.sha256 != opened.variant(REFERENCE).sha256:
        raise InputError(f"{file} is the evidence of another model: its reference is not that of {opened.folder}")
    recorded = {"clean": "clean"} if audited.terms.eps is None else {"clean": "clean", "adversarial": "robust"}
    size = (audited.samples, 1 + len(audited.candidates))
    reference = {check: np.concatenate([*read_rows(file, name, size, 1024)])[:, 0] for check, name in recorded.items()}
    if not all(((scores >= 0) & (scores <= 1)).all() for scores in reference.values()):
        raise InputError(f"{file} is damaged: its scores are not from 0 to 1")
    if audited.terms.multi_label:
        reference[_LABELS] = np.ones(audited.samples)

    replays, notes = [], list(opened.notes if variants else opened.left_out_by(kind))
    for name in variants or [name for name in opened.deployed_by(kind) if name != REFERENCE]:
        engine = opened.open_engine(name, kind)
        scores = _replay(opened, name, engine, file, audited, progress)
        drops = {check: paired_drop(reference[check], scores[check]) for check in reference}
        failed = decide(drops.values(), audited.terms.max_drop) == "fail"
        replayed = float(scores["adversarial"].mean()) if "adversarial" in reference else None
        replays.append(Replay(name, "fail" if failed else "consistent", float(scores["clean"].mean()), replayed, drops))
        if failed:
            notes += keep_record(opened, _failure(opened, name, engine, audited, drops))
    verdict = "fail" if any(replay.verdict == "fail" for replay in replays) else "consistent"
    accuracies = {check: float(scores.mean()) for check, scores in reference.items()}
    return VerifyResult(verdict, audited.samples, audited.terms, kind.identity(), accuracies, (*replays,), (*notes,))


def _replay(
    bundle: Bundle, name: str, engine: Engine, file: Path, audited: RecordedAudit, progress: Progress
) -> dict[CheckName, NDArray[np.float64]]:
    paths, rng, names = bundle.paths_of(name), np.random.default_rng(0), [row.name for row in audited.candidates]

    def run(images: Batch) -> Logits:
        return np.concatenate([engine.run(x[None], paths.draw(rng)) for x in images]) if paths else engine.run(images)

    shape, count, models = bundle.manifest.input, audited.samples, 1 + len(audited.candidates)
    rows, sizes = max(1, _PIXELS_AT_ONCE // (shape.height * shape.width)), {"labels": (), "images": shape.hwc}
    sizes |= {"examples": (models, *shape.hwc)} if audited.terms.eps is not None else {}
    sizes |= {"decisions": (engine.classes,)} if audited.terms.multi_label else {}
    found = defaultdict[CheckName, list[NDArray[np.float64]]](list)
    for arrays in zip(*(read_rows(file, array, (count, *size), rows) for array, size in sizes.items()), strict=True):
        progress(f"replaying on {name}", rows * len(found["clean"]), count)
        part = dict(zip(sizes, arrays, strict=True))
        stacks = [part["images"], *(part["examples"].swapaxes(0, 1) if "examples" in part else ())]
        logits = [run(next(batches(stack, shape, rows))) for stack in stacks]
        scores = [scores_of(each, part["labels"]) for each in logits]
        # The worst of several draws would count a random model's bad luck, so only its own example counts.
        own = scores[-models:][1 + names.index(name) if name in names and "examples" in part else 0]
        found["clean"].append(scores[0])
        found["adversarial"].append(own if paths else np.min(scores, axis=0))
        if "decisions" in part:
            found[_LABELS].append(scores_of(logits[0], part["decisions"] > 0))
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
