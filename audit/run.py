"""From a bundle and a data set to an audit's result."""

import os
import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..datasets import Fingerprints, load_dataset
from ..runtime import Bundle, InputError
from ..runtime.atomic import check_writable, write_file
from ..runtime.engines import Engine, find_backend
from ..runtime.manifest import REFERENCE
from ..runtime.progress import Progress, silent
from ..runtime.records import AuditRecord, write_record
from ..runtime.verdict import Check, Effort, overall
from .budget import halving_eps
from .compare import compare
from .doubts import about_the_twin
from .measure import Tally
from .options import ALL_CHECKS, check_terms
from .result import AuditResult, Candidate, Measurement, NotAudited
from .sampling import Sampler, planned_sizes
from .subject import Subject
from .twin import Twin

RESULT_FILE = "audit.json"

# The twin keeps every activation for the backward pass, so its batch shrinks as the images grow.
_BATCH_PIXELS = 100_000
_LATENCY_ROUNDS = 50


def audit(
    bundle: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str],
    variants: Sequence[str] = (),
    eps: float | None = None,
    samples: int | None = None,
    effort: Effort = "quick",
    checks: Sequence[Check] = ALL_CHECKS,
    max_drop: float = 2.0,
    backend: str | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
) -> AuditResult:
    """Compare a bundle's variants with its reference, and keep the verdicts in the bundle.

    By default: every variant that runs here as deployed, on a sample that grows until each has a verdict,
    at an `eps` that halves the reference's accuracy. `max_drop` is in points.
    """
    terms = check_terms(eps, effort, checks, max_drop)
    if samples is not None and samples < 1:
        raise InputError(f"an audit needs at least one image, not {samples}")
    if out is not None:
        check_writable(Path(out) / RESULT_FILE)
    opened, engine_type = Bundle.open(bundle), find_backend(backend)
    manifest, shape = opened.manifest, opened.manifest.input
    foreign = {n: v.target for n, v in manifest.variants.items() if v.target not in (None, engine_type.target)}
    names = list(dict.fromkeys(variants)) or [n for n in manifest.variants if n != REFERENCE and n not in foreign]

    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    subjects = [_open_subject(opened, name, engine_type, rng) for name in (REFERENCE, *names)]
    reference, *candidates = subjects
    doubts: dict[Subject, list[str]] = {subject: [] for subject in subjects}
    for subject in candidates:
        if subject.name in foreign:
            doubts[subject].append(f"it is made for {foreign[subject.name]}, and was only simulated on this backend")

    dataset = load_dataset(data)
    split, seen = dataset.audit_split(manifest.classes), Fingerprints(opened.read_fingerprints())
    batch = max(4, min(128, _BATCH_PIXELS // (shape.height * shape.width)))
    # Drawn in an order of its own, so that choosing eps is not fitted to the first images audited.
    trial = Sampler(split, shape, seen, seed + 1).take(batch)
    if trial is None:
        doubts[reference].append("every image in this data was used in training or calibration")
        seen = Fingerprints()
        trial = Sampler(split, shape, seen, seed + 1).take(batch)
        assert trial is not None
    notes = []
    if "adversarial" in terms.checks:
        for subject in subjects:
            doubts[subject] += about_the_twin(subject, trial[0])
        if terms.eps is None:
            progress("choosing eps", 0, 1)
            terms = terms.model_copy(update={"eps": halving_eps(reference, *trial, generator)})
            progress("choosing eps", 1, 1)
            notes.append("eps was chosen to leave the reference about half of its accuracy; --eps sets your own")

    sampler = Sampler(split, shape, seen, seed)
    found = compare(
        reference,
        candidates,
        sampler,
        terms,
        sizes=planned_sizes(len(split), samples),
        batch=batch,
        known_doubts=doubts,
        generator=generator,
        progress=progress,
    )
    latencies = _latencies(subjects, trial[0][:1])
    measured = {s: _measurement(opened, s.name, found.tallies[s], latencies[s]) for s in subjects}
    result = AuditResult(
        verdict=overall(judgement.verdict for judgement in found.judgements.values()),
        samples=sampler.taken,
        eps=terms.eps,
        terms=terms,
        alpha=found.alpha,
        seed=seed,
        data=dataset.name,
        engine=engine_type.identity(),
        reference=measured[reference],
        candidates=tuple(
            Candidate(**dict(measured[subject]), verdict=j.verdict, drops=j.drops, reasons=j.reasons)
            for subject, j in found.judgements.items()
        ),
        not_audited=tuple(
            NotAudited(name=name, reason=f"it needs {foreign[name]}" if name in foreign else "it was not asked for")
            for name in manifest.variants
            if name not in (REFERENCE, *names)
        ),
        notes=(*notes, *_sampling_notes(sampler, samples)),
    )
    return _keep(result, opened, out)


def _open_subject(bundle: Bundle, name: str, backend: type[Engine], rng: np.random.Generator) -> Subject:
    variant, engine = bundle.variant(name), bundle.open_engine(name, backend)
    paths = bundle.manifest.paths if variant.takes_path else None
    return Subject(name, variant.precision, engine, Twin(bundle.read_graph(name), name), paths, rng)


def _latencies(subjects: Sequence[Subject], image: Tensor) -> dict[Subject, float]:
    """In turns, so that a busy machine slows every model alike."""
    rounds = [
        [s.engine.latency_ms(image.numpy(), s.draw_paths(1)[0]) for s in subjects] for _ in range(_LATENCY_ROUNDS)
    ]
    return dict(zip(subjects, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _measurement(bundle: Bundle, name: str, tally: Tally, latency_ms: float) -> Measurement:
    return Measurement(
        name=name,
        sha256=bundle.variant(name).sha256,
        bytes=bundle.graph_file(name).stat().st_size,
        latency_ms=latency_ms,
        clean=float(tally["clean"].mean()),
        noise=tally.mean("corruption"),
        fgsm=tally.mean("fgsm"),
        pgd=tally.mean("pgd"),
        robust=tally.mean("adversarial"),
    )


def _sampling_notes(sampler: Sampler, asked: int | None) -> Iterator[str]:
    if sampler.seen:
        yield f"images left out because training or calibration used them: {sampler.seen:,}"
    if sampler.repeated:
        yield f"images left out as copies of others: {sampler.repeated:,}"
    if asked is not None and sampler.taken < asked:
        yield f"the data has only {sampler.taken:,} of the {asked:,} images asked for"


def _keep(result: AuditResult, bundle: Bundle, out: str | os.PathLike[str] | None) -> AuditResult:
    """Write the verdicts into the bundle, and the whole result into `out`."""
    try:
        for candidate in result.candidates:
            record = AuditRecord(
                created=datetime.now(timezone.utc),
                variant=candidate.name,
                sha256=candidate.sha256,
                reference_sha256=result.reference.sha256,
                engine=result.engine,
                terms=result.terms,
                samples=result.samples,
                verdict=candidate.verdict,
                reasons=candidate.reasons,
                drops=candidate.drops,
                latency_ms=candidate.latency_ms,
            )
            write_record(bundle, record)
    except OSError as error:  # A bundle may be read-only.
        note = f"the verdicts could not be kept in {bundle.folder}: {error.strerror}"
        result = result.model_copy(update={"notes": (*result.notes, note)})
    if out is not None:
        write_file(Path(out) / RESULT_FILE, result.model_dump_json(indent=2).encode())
    return result
