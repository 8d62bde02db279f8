"""Where a bundle may be written."""

import re
from pathlib import Path

from ..runtime.atomic import check_writable
from ..runtime.bundle import AUDITS_FOLDER, FINGERPRINTS_FILE, MANIFEST_FILE
from ..runtime.errors import InputError
from ..runtime.images import DESKTOP_LITTER

_VARIANT = r"(reference|(fp32|(fp16|int8)-(cpu|tensorrt))(-s\d+)?)"
_PART_OF_A_BUNDLE = re.compile(
    rf"{MANIFEST_FILE}|{FINGERPRINTS_FILE}|{_VARIANT}\.onnx|{AUDITS_FOLDER}(/{_VARIANT}-\w+\.json)?"
)


def check_destination(folder: Path, *, force: bool, source: Path | None = None) -> None:
    """`force` replaces a bundle, even a damaged one, but never deletes anything else."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a bundle is a folder: choose another name")
    if folder.resolve() == Path.cwd():
        raise InputError("a bundle needs a folder of its own, not the current one")
    for entry in folder.rglob("*"):
        name = entry.relative_to(folder).as_posix()
        if not _PART_OF_A_BUNDLE.fullmatch(name) and entry.name not in DESKTOP_LITTER:
            raise InputError(f"{folder} holds {name}, which is no part of a bundle: choose another folder")
    if any(folder.glob("*")) and not force:
        raise InputError(f"{folder} exists: choose another name, or replace it with --force")
    if source and source.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{source} is inside {folder}, which would be replaced: choose another folder")
    check_writable(folder)
