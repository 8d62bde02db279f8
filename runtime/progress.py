"""How long-running functions report progress without knowing who is listening."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, detail: str = "") -> None: ...


def silent(task: str, done: int, total: int, detail: str = "") -> None:
    """The default listener."""
