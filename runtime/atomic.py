"""Files and folders that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import InputError


def check_writable(path: Path) -> None:
    """Fail now, before the work that would be lost, if `path` could not be created."""
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {parent} is not a writable folder")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once the block has ended well."""
    path = path.resolve()
    staged = _sibling(path, "partial")
    try:
        with _synced(staged) as file:
            yield file
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    """Create or replace one file."""
    with replacing(path) as file:
        file.write(content)


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Create or replace a folder. The old one is deleted only once the new one is in its place."""
    path = path.resolve()
    staged, previous = _sibling(path, "partial"), _sibling(path, "previous")
    try:
        staged.mkdir()
        for name, content in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            with _synced(staged / name) as file:
                file.write(content)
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


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
