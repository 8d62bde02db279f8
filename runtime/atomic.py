"""Files and folders that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from .errors import InputError


def check_writable(path: Path) -> None:
    """Fail now, before the work that would be lost, if `path` could not be created."""
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {parent} is not a writable folder")


def write_file(path: Path, content: bytes) -> None:
    """Create or replace one file."""
    path = path.resolve()
    staged = _sibling(path, "partial")
    try:
        _write_synced(staged, content)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Create or replace a folder. The old one is deleted only once the new one is in its place."""
    path = path.resolve()
    staged, previous = _sibling(path, "partial"), _sibling(path, "previous")
    try:
        staged.mkdir()
        for name, content in files.items():
            _write_synced(staged / name, content)
        if path.exists():
            path.rename(previous)
        staged.rename(path)
    except BaseException:
        if previous.exists() and not path.exists():
            previous.rename(path)
        shutil.rmtree(staged, ignore_errors=True)
        raise
    shutil.rmtree(previous, ignore_errors=True)


def _sibling(path: Path, purpose: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.{purpose}")


def _write_synced(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
