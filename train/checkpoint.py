"""A checkpoint: one safetensors file that describes itself. Loading one runs no code."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from ..datasets import Fingerprints
from ..runtime.atomic import check_writable
from ..runtime.errors import InputError, reading
from ..runtime.foreign import check_not_foreign
from ..runtime.schema import DataUse, InputShape, Record
from .models import Model, ModelConfig, build_model
from .recipes import Recipe
from .tensor_file import read_tensors, write_tensors

_FINGERPRINTS = "training_fingerprints"
_KIND = "an edgeproof checkpoint"


class CheckpointInfo(Record):
    format_version: Literal[1, 2] = 2
    model: ModelConfig
    input: InputShape
    classes: tuple[str, ...] = Field(min_length=2)
    training: DataUse
    validation_images: int = 0
    recipe: Recipe
    seed: int


@dataclass(frozen=True)
class Checkpoint:
    info: CheckpointInfo
    model: Model
    fingerprints: Fingerprints
    """Of the training and validation images."""


def check_destination(file: Path, *, force: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file} is a folder: name a file, such as {file / 'model.safetensors'}")
    if file.exists() and not force:
        raise InputError(f"{file} exists: choose another name, or replace it with --force")
    check_writable(file)


def save_checkpoint(checkpoint: Checkpoint, file: str | os.PathLike[str], *, force: bool = False) -> None:
    fingerprints = torch.tensor(np.frombuffer(checkpoint.fingerprints.packed(), np.uint8))
    check_destination(Path(file), force=force)
    write_tensors(Path(file), checkpoint.info, checkpoint.model.state_dict() | {_FINGERPRINTS: fingerprints})


def load_checkpoint(file: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint, with its model on the CPU and in evaluation mode."""
    file = Path(file)
    if not file.is_file():
        raise InputError(f"{file} is a folder, not a checkpoint" if file.is_dir() else f"{file}: no such file")
    with reading(file, _KIND):
        check_not_foreign(file)
    info, tensors = read_tensors(file, CheckpointInfo, _KIND)
    with reading(file, _KIND):
        fingerprints = Fingerprints(tensors.pop(_FINGERPRINTS).numpy().tobytes())
        with torch.device("meta"):  # So that the metadata alone cannot claim any memory.
            model = build_model(info.model, info.input, len(info.classes))
        types = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        model.load_state_dict(tensors, assign=True)
        if odd := [name for name, tensor in tensors.items() if tensor.dtype != types[name]]:
            raise ValueError(f"{odd[0]} is not {types[odd[0]]}")
    return Checkpoint(info, model.eval(), fingerprints)
