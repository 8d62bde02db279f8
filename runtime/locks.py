"""Locks between processes. The system frees one when its process dies, so a kill leaves none held."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

LOCK_SUFFIX = ".edgeproof-lock"


class BusyError(Exception):
    """Someone else holds the lock."""


def give_up() -> None:
    """The `waiting` of a caller that would rather not wait."""
    raise BusyError


@contextmanager
def locked(file: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`file` exists only while the lock is held, or until the next holder if this one is killed."""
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
