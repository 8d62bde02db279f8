"""Sharing work between the cores that this process may use."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

__all__ = ["in_threads"]

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8
"""Each may hold a decoded photo, and more of them would only wait for the interpreter."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def image_threads() -> int:
    return min(cores(), _MOST_THREADS)


def pool(workers: int) -> ThreadPoolExecutor:
    return _pool(os.getpid(), workers)


def in_threads(work: Callable[[T], R], items: Sequence[T], *, light: bool = False) -> Iterator[R]:
    """Map `work` in threads, for library calls outside the interpreter's lock. `light` work is faster on one thread."""
    threads = image_threads()
    return map(work, items) if light or min(threads, len(items)) < 2 else pool(threads).map(work, items)


@cache
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    """One for each process, since a fork inherits no threads."""
    return ThreadPoolExecutor(workers)
