"""The folder that an audit writes, and which of the files in it an audit may replace."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ...runtime import InputError
from ...runtime.atomic import check_writable, write_file
from ...runtime.bundle import sha256
from ..checks import Results
from ..journal import Journal
from ..models.lineup import Lineup
from ..result import AuditResult
from .evidence import EVIDENCE_FILE, write_evidence
from .gallery import lost_images
from .pages import as_html, as_markdown

RESULT_FILE = "audit.json"
REPORT_FILE = "report.html"
SUMMARY_FILE = "summary.md"

# What each of the files has near its start if an audit wrote it.
_MARKS = {
    EVIDENCE_FILE: b"format_version.npy",
    REPORT_FILE: b"| edgeproof audit</title>",
    SUMMARY_FILE: b"### edgeproof audit: ",
    RESULT_FILE: b'"curve_images":',
}
AUDIT_FILES = tuple(_MARKS)


def unused_folder(model: Path, options: str, finished: Sequence[str] = (RESULT_FILE,)) -> Path:
    """Choose a folder for an audit that was given none. The same options find an unfinished one again."""
    stem = f"{model.resolve().stem[:100].replace(':', '-')}-{sha256(options.encode(errors='replace'))[:6]}"
    folders = (Path("edgeproof-audits") / f"{stem}-{number}" for number in count(1))
    return next(folder for folder in folders if not any((folder / name).exists() for name in finished))


def check_outside(folder: Path, bundle: Path, option: str) -> None:
    if folder.resolve().is_relative_to(bundle.resolve()):
        raise InputError(f"{folder} is inside the bundle, which must hold none of your images: choose another {option}")


def check_replaceable(folder: Path, *, force: bool) -> None:
    check_writable(folder / RESULT_FILE)
    for name, mark in _MARKS.items():
        if (file := folder / name).exists() and not force:
            with file.open("rb") as stream:
                if mark not in stream.read(1024):
                    raise InputError(f"{file} is not an audit's file: choose another --out, or replace it with --force")


def write_outputs(
    folder: Path, result: AuditResult, results: Sequence[Results], journal: Journal, lineup: Lineup
) -> None:
    """Write the audit's files. The JSON comes last, and marks the folder as finished."""
    write_evidence(folder / EVIDENCE_FILE, result, results, journal, lineup)
    write_file(folder / REPORT_FILE, as_html(result, lost_images(results, journal, lineup.classes.names)).encode())
    write_file(folder / SUMMARY_FILE, as_markdown(result).encode())
    write_file(folder / RESULT_FILE, result.model_dump_json(indent=2).encode())
    journal.discard()
