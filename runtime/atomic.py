"""Files and folders that appear whole or not at all.

A write is staged beside its destination under a lock, so whatever is staged and not locked was left by a kill.
"""

import glob
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import InputError, writing
from .locks import LOCK_SUFFIX, BusyError, give_up, locked

__all__ = [
    "check_writable", "delete_leftovers", "exclusive", "is_staging", "recover", "replacing", "write_file",
    "write_folder",
]  # fmt: skip

_STAGING = re.compile(rf"(\..+)(\.[0-9a-f]{{8}}\.partial|{re.escape(LOCK_SUFFIX)})", re.DOTALL)
_LONGEST_NAME = 50


def check_writable(path: Path) -> None:
    """Fail now, before the work that would be lost, if `path` could not be created."""
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {parent} is not a writable folder")


@contextmanager
def exclusive(folder: Path, waiting: Callable[[], None], *, from_outside: bool = False) -> Iterator[None]:
    """Keep others who ask for `folder` out of it. If one is in it, call `waiting` once, and wait. Not reentrant.

    A folder that will be replaced is locked `from_outside`. Folders that were made only for the lock are removed.
    """
    folder = folder.resolve()
    lock = folder.with_name(f"{_hidden(folder)}.in-use{LOCK_SUFFIX}") if from_outside else folder / LOCK_SUFFIX
    with ExitStack() as held:
        for made in [parent for parent in reversed(lock.parents) if not parent.exists()]:
            held.callback(_remove_if_empty, made)
        with writing(folder):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(lock, waiting))
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file to write, which takes the place of `path` once the block has ended well."""
    path = path.resolve()
    with _staging(path) as staged:
        with _synced(staged) as file:
            yield file
        staged.replace(path)


def write_file(path: Path, content: bytes) -> None:
    """Create or replace one file."""
    with replacing(path) as file:
        file.write(content)


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Create or replace a folder. The old one is deleted only once the new one is in its place."""
    path = path.resolve()
    with _staging(path) as staged:
        staged.mkdir()
        for name, content in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            with _synced(staged / name) as file:
                file.write(content)
        try:
            if path.exists():
                path.rename(staged.with_suffix(".previous"))
            staged.rename(path)
        finally:
            _settle(path)


def recover(path: Path) -> None:
    """Put back a folder that a kill caught between the two renames of `write_folder`."""
    path = path.resolve()
    if not path.exists() and _set_aside(path):
        with locked(_lock_of(path)):  # A writer that is still running finishes first.
            _settle(path)


def is_staging(entry: Path) -> bool:
    """Tell whether an entry belongs to a write, running or killed."""
    return bool(_STAGING.fullmatch(entry.name))


def delete_leftovers(folder: Path) -> list[Path]:
    """Delete what killed writes left in a folder. Return what has to stay, as running writes still use it."""
    kept = []
    for entry in list(folder.glob(".*")):
        if match := _STAGING.fullmatch(entry.name):
            try:
                with locked(folder / f"{match[1]}{LOCK_SUFFIX}", give_up):
                    if match[2] != LOCK_SUFFIX:
                        _delete(entry)
            except BusyError:
                kept.append(entry)
            except OSError:  # Another user's, which is no reason to stop.
                continue
    return kept


@contextmanager
def _staging(path: Path) -> Iterator[Path]:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        delete_leftovers(path.parent)
        with locked(_lock_of(path)):
            staged = path.with_name(f"{_hidden(path)}.{secrets.token_hex(4)}.partial")
            try:
                yield staged
            finally:
                _delete(staged)


def _settle(path: Path) -> None:
    """Put the latest folder that was set aside back if nothing took its place, and delete the rest."""
    for previous in sorted(_set_aside(path), key=lambda folder: -folder.stat().st_ctime_ns):
        if path.exists():  # Renamed first, so that a half-deleted folder is never put back.
            _delete(previous.rename(previous.with_suffix(".partial")))
        else:
            previous.rename(path)


def _set_aside(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(_hidden(path))}.{'[0-9a-f]' * 8}.previous"))


def _hidden(path: Path) -> str:
    """Short enough to take suffixes, and shared with no other name."""
    name = path.name
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
    return f".{name}"


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{_hidden(path)}{LOCK_SUFFIX}")


def _delete(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)
    with suppress(OSError):
        entry.unlink()


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
