"""How far a run has come, and the file from which it resumes."""

from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from torch import Tensor

from ..runtime.errors import InputError
from ..runtime.schema import Record
from .arithmetic import Arithmetic
from .evaluate import Score
from .tensor_file import read_tensors, write_tensors


class Epoch(Record):
    number: int
    seconds: float
    """Since the run began, without the time for which it was stopped."""
    learning_rate: float
    loss: float
    validation: Score | None


class Position(BaseModel):
    """A run's progress. It holds no generator's state: each step seeds its own from the run's seed and its number."""

    arithmetic: Arithmetic
    step: int = 0
    loss_sum: float = 0
    seconds: float = 0
    history: list[Epoch] = []
    best_epoch: int = 0


class Snapshot(Record):
    format_version: Literal[1] = 1
    run: dict[str, Any]
    """Everything that decides the weights."""
    position: Position


Groups = dict[str, dict[str, Tensor]]
"""The tensors of the model, of its best epoch and of each parameter's optimiser state."""


def save_snapshot(file: Path, snapshot: Snapshot, groups: Groups) -> None:
    flat = {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}
    write_tensors(file, snapshot, flat)


def load_snapshot(file: Path, run: dict[str, Any], *, force: bool) -> tuple[Position, Groups] | None:
    """Return the saved position and tensors, or None if nothing resumes. Only `force` gives up another run's work."""
    if not file.exists():
        return None
    try:
        snapshot, flat = read_tensors(file, Snapshot, "an unfinished training run")
        if changed := [key for key in run if run[key] != snapshot.run.get(key)]:
            raise InputError(f"{file} is an unfinished run that differs in its {changed[0].replace('_', ' ')}")
    except InputError as error:
        if force:
            return None
        raise InputError(f"{error}; --force starts again") from error
    groups: Groups = defaultdict(dict)
    for key, tensor in flat.items():
        group, _, name = key.rpartition("/")
        groups[group][name] = tensor
    return snapshot.position, groups
