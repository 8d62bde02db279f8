"""Failures that the user can fix. The command line prints each as one line and exits with 2."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from pydantic_core import ValidationError

__all__ = [
    "REFUSALS", "EdgeproofError", "ExportError", "InputError", "LinkError", "RequirementError", "check_choices",
    "check_downloaded", "describe", "missing_extra", "reading", "writing",
]  # fmt: skip


class EdgeproofError(Exception):
    """Base of every error that is not a bug in edgeproof."""


class InputError(EdgeproofError, ValueError):
    """A file, array or option that cannot be used."""


class RequirementError(EdgeproofError):
    """A package, backend or device that this machine lacks."""


class ExportError(EdgeproofError):
    """A graph that does not compute the model that it was made from."""


class LinkError(EdgeproofError):
    """A device that cannot be reached, or whose link has failed."""


REFUSALS = (InputError, RequirementError, ExportError)
"""The errors that may be about one file or engine, so that the work can go on with the others."""


def missing_extra(module: str, extra: str) -> RequirementError:
    return RequirementError(
        f"{module} is not installed: add it with `pip install '.[{extra}]'` in edgeproof's source folder, "
        f"or put [{extra}] after the wheel's name{', in an environment without [cpu]' * (extra == 'gpu')}"
    )


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Report whatever a third-party decoder raises on a damaged file as one line naming that file."""
    try:
        yield
    except (EdgeproofError, ImportError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror.lower()}") from error
        raise InputError(f"{path} is damaged or is not {kind}: {describe(error)}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file that found no room, which the system's own error does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def check_choices(kind: str, given: Iterable[str], known: Any) -> None:
    """Refuse any name in `given` that is not in `known`, which is a Literal or a collection of names."""
    if unknown := set(given) - set(known := get_args(known) or known):
        raise InputError(f"there is no {kind} {min(unknown)!r}; choose from: {', '.join(known)}")


def check_downloaded(path: Path, content: bytes) -> None:
    """Name the two usual reasons why a model file is no model."""
    if not content:
        raise InputError(f"{path} is empty")
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def describe(error: Exception) -> str:
    """Return the cause of an error, in one line."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    return " ".join(str(error).split())[:300] or type(error).__name__
