"""Results go to stdout; progress and remarks go to stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from ..runtime.progress import Progress
from ..runtime.words import printable

_LOG_SECONDS = 15


def say(*results: RenderableType) -> None:
    console = _console(stderr=False)
    for result in results:
        console.print(result, soft_wrap=isinstance(result, str))


def remark(text: str) -> None:
    _console(stderr=True).print(printable(text), style="dim", soft_wrap=True)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Show bars on a terminal, and a line now and then in a log."""
    console = _console(stderr=True)
    if not console.is_terminal:
        yield _ProgressLog()
        return
    columns = (
        TextColumn("{task.description}"),
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}"),
    )
    with Bars(*columns, console=console, transient=True, refresh_per_second=4) as bars:
        tasks: dict[str, TaskID] = {}

        def update(task: str, done: int, total: int, detail: str = "") -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(task, detail=detail)
            bars.update(tasks[task], completed=done, total=total, detail=detail)

        yield update


class _ProgressLog:
    def __init__(self) -> None:
        self._task, self._printed = "", 0.0

    def __call__(self, task: str, done: int, total: int, detail: str = "") -> None:
        if task != self._task or time.monotonic() - self._printed > _LOG_SECONDS:
            self._task, self._printed = task, time.monotonic()
            print(f"{task} {done}/{total} {detail}".rstrip(), file=sys.stderr, flush=True)


@cache  # One console for each stream, so that a remark is printed above the bars and not through them.
def _console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)
