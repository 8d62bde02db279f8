"""From a bundle or an ONNX file, and a data set, to an audit's result and its files."""

import os
from collections.abc import Sequence
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from ..datasets import load_dataset
from ..runtime import Bundle, InputError
from ..runtime.atomic import check_writable, write_file
from ..runtime.bundle import sha256
from ..runtime.engines import CpuEngine, find_backend
from ..runtime.progress import Progress, Remark, silent, unheard
from ..runtime.records import AuditRecord, write_record
from ..runtime.verdict import Check, Effort, Norm, PixelGrid
from ..runtime.words import printable
from .evidence import EVIDENCE_FILE, write_evidence
from .files.classes import Classes
from .files.interface import Layout, Preprocessing
from .journal import Journal
from .lineup import bundle_lineup, file_lineup
from .options import ALL_CHECKS, NamedAttack, check_options
from .report import as_html, as_markdown, lost_images
from .result import AuditResult
from .session import Session

RESULT_FILE = "audit.json"
REPORT_FILE = "report.html"
SUMMARY_FILE = "summary.md"
AUDIT_FILES = (EVIDENCE_FILE, REPORT_FILE, SUMMARY_FILE, RESULT_FILE)


def unused_folder(model: Path, options: str, finished: Sequence[str] = (RESULT_FILE,)) -> Path:
    """Where an audit goes when no folder is named. The same options find an unfinished one again."""
    stem = f"{model.resolve().stem[:100]}-{sha256(options.encode(errors='replace'))[:6]}"
    folders = (Path("edgeproof-audits") / f"{stem}-{number}" for number in count(1))
    return next(folder for folder in folders if not any((folder / name).exists() for name in finished))


def check_outside(folder: Path, bundle: Path, option: str) -> None:
    if folder.resolve().is_relative_to(bundle.resolve()):
        raise InputError(f"{folder} is inside the bundle, which must hold none of your images: choose another {option}")


def audit(
    model: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str],
    reference: str | os.PathLike[str] | None = None,
    variants: Sequence[str] = (),
    eps: float | None = None,
    norm: Norm = "linf",
    pixels: PixelGrid = "float",
    samples: int | None = None,
    effort: Effort = "standard",
    attacks: Sequence[NamedAttack] = (),
    checks: Sequence[Check] = ALL_CHECKS,
    cifar10_c: str | os.PathLike[str] | None = None,
    max_drop: float = 2.0,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    resize: int | None = None,
    crop: int | None = None,
    layout: Layout | None = None,
    classes: Classes = None,
    backend: str | None = None,
    url: str | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    remark: Remark = unheard,
) -> AuditResult:
    """Compare a bundle's variants with its reference, or an ONNX file with `reference`; or measure one file.

    By default: every variant that runs here as deployed, on a sample that grows until each has a verdict, at the `eps`
    of the model's adversarial training, or else at one that halves the reference's accuracy.
    `max_drop` is in points. `mean` to `classes` describe ONNX files.
    With `url`, a running `edgeproof serve` judges the variant that it serves.
    A bundle keeps the verdicts. The folder `out` gets the report and the evidence, and lets an audit resume.
    """
    options = check_options(
        eps=eps,
        norm=norm,
        pixels=pixels,
        effort=effort,
        attacks=attacks,
        checks=checks,
        max_drop=max_drop,
        samples=samples,
        seed=seed,
    )
    model, folder, given = (
        Path(model),
        None if out is None else Path(out),
        Preprocessing(mean, std, resize, crop, layout),
    )
    if folder:
        check_writable(folder / RESULT_FILE)
    if model.suffix.lower() == ".onnx":
        if variants or url or backend not in (None, CpuEngine.name):
            raise InputError("an ONNX file has no variants, and runs on the cpu backend: export it to get others")
        find_backend(CpuEngine.name)
        bundle, dataset = None, load_dataset(data, progress=progress)
        lineup = file_lineup([model] if reference is None else [Path(reference), model], given, classes, dataset)
    else:
        bundle = Bundle.open(model)
        if reference is not None or classes is not None or given != Preprocessing():
            raise InputError(f"{model} is a bundle, which holds its own reference, preprocessing and class names")
        if folder:
            check_outside(folder, model, "--out")
        lineup, dataset = (
            bundle_lineup(bundle, variants, find_backend(backend), url),
            load_dataset(data, progress=progress),
        )

    published = None if cifar10_c is None else Path(cifar10_c)
    session = Session(lineup, dataset, options, cifar10_c=published, out=folder, progress=progress, remark=remark)
    result = session.run()
    if bundle:
        try:
            _keep_verdicts(bundle, result)
        except OSError as error:  # A bundle may be read-only.
            note = f"the verdicts could not be kept in {bundle.folder}: {error.strerror}"
            result = result.model_copy(update={"notes": (*result.notes, printable(note))})
    if folder and session.journal:
        _write_files(folder, result, session.journal, lineup.classes)
    return result


def _keep_verdicts(bundle: Bundle, result: AuditResult) -> None:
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
            fp32_latency_ms=result.fp32_latency_ms,
        )
        write_record(bundle, record)


def _write_files(folder: Path, result: AuditResult, journal: Journal, classes: Sequence[str]) -> None:
    """The JSON comes last, and marks the folder as finished."""
    write_evidence(folder / EVIDENCE_FILE, result, journal)
    write_file(folder / REPORT_FILE, as_html(result, lost_images(result, journal, classes)).encode())
    write_file(folder / SUMMARY_FILE, as_markdown(result).encode())
    write_file(folder / RESULT_FILE, result.model_dump_json(indent=2).encode())
    journal.discard()
