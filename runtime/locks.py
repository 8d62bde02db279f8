"""Locks between processes. The system frees one when its process dies, so a kill leaves none held."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

LOCK_SUFFIX = ".edgeproof-lock"


class BusyError(Exception):
    """The error for a lock that someone else holds."""


def give_up() -> None:
    """Raise `BusyError`. This is the `waiting` of a caller that would rather not wait."""
    raise BusyError


@contextmanager
def locked(file: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a lock on `file`, which exists only while held, or until the next holder if this one is killed."""
    lock = FileLock(file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        waiting()
        lock.acquire()
    try:
        yield
    finally:
        # While it is still held: one who waits then finds that the file has gone, and locks a new one.
        with suppress(OSError):
            file.unlink()
        lock.release()
