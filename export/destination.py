"""Where a bundle may be written."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import get_args

from ..runtime.atomic import check_writable, delete_leftovers, exclusive, is_staging, recover
from ..runtime.bundle import AUDITS_FOLDER, FINGERPRINTS_FILE, MANIFEST_FILE, Bundle
from ..runtime.errors import InputError
from ..runtime.images import DESKTOP_LITTER
from ..runtime.schema import Precision
from .targets import TARGETS

_VARIANT = rf"reference|(fp32|({'|'.join(get_args(Precision))})-({'|'.join(TARGETS)}))(-[srw]\d+)*"


@contextmanager
def claimed(folder: Path, source: object) -> Iterator[None]:
    """Keep other commands from replacing a bundle while this one makes it of `source`, and audits it."""
    check_destination(folder, force=True)
    if isinstance(source, (str, os.PathLike)) and Path(source).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{source} is inside {folder}, which would be replaced: choose another folder")
    with exclusive(folder, partial(refuse_as_busy, folder), from_outside=True):
        yield


def refuse_as_busy(folder: Path) -> None:
    raise InputError(f"another command is writing to {folder}: run this one again when it has finished")


def check_destination(folder: Path, *, force: bool) -> None:
    """Refuse a folder that holds anything but a bundle. `force` allows that, even if it is damaged."""
    recover(folder)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a bundle is a folder: choose another name")
    if folder.resolve() == Path.cwd():
        raise InputError("a bundle needs a folder of its own, not the current one")
    part_of_a_bundle = _own_files(folder)
    for entry in folder.rglob("*"):
        name = entry.relative_to(folder).as_posix()
        if not (part_of_a_bundle.fullmatch(name) or entry.name in DESKTOP_LITTER or is_staging(entry)):
            raise InputError(f"{folder} holds {name}, which is no part of a bundle: choose another folder")
    if any(folder.glob("*")) and not force:
        raise InputError(f"{folder} exists: choose another name, or replace it with --force")
    check_writable(folder)
    if delete_leftovers(folder) or delete_leftovers(folder / AUDITS_FOLDER):
        refuse_as_busy(folder)


def _own_files(folder: Path) -> re.Pattern[str]:
    variants = [_VARIANT]
    with suppress(InputError):
        variants += Bundle.open(folder).manifest.unknown_variants
    variant = f"({'|'.join(variants)})"
    return re.compile(rf"{MANIFEST_FILE}|{FINGERPRINTS_FILE}|{variant}\.onnx|{AUDITS_FOLDER}(/{variant}-\w+\.json)?")
