"""How long-running functions report progress without knowing who is listening."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from .errors import LinkError

__all__ = ["Progress", "Remark", "resumable", "silent", "unheard"]

_GOES_ON = "; the same command goes on from here"


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, detail: str = "") -> None: ...


Remark = Callable[[str], None]
"""Takes a line that should stay on the screen, such as a time estimate."""


def silent(task: str, done: int, total: int, detail: str = "") -> None:
    """Ignore a report of progress. This is the default listener."""


def unheard(line: str) -> None:
    """Ignore a line. This is the default `Remark`."""


@contextmanager
def resumable(remark: Remark) -> Iterator[None]:
    """Tell the user how to resume if interrupted. Use this around work that keeps its results on disk as it goes."""
    try:
        yield
    except KeyboardInterrupt:
        remark("Interrupted. The same command goes on from here.")
        raise
    except LinkError as error:
        raise LinkError(str(error).removesuffix(_GOES_ON) + _GOES_ON) from error
