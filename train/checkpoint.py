"""A checkpoint: one safetensors file that describes itself. Loading one runs no code."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from ..datasets import Fingerprints
from ..runtime.atomic import check_writable, write_file
from ..runtime.errors import InputError, reading
from ..runtime.schema import DataUse, InputShape, Record, parse_versioned
from .models import Model, ModelConfig, build_model
from .recipes import Recipe

_FINGERPRINTS = "training_fingerprints"


class CheckpointInfo(Record):
    format_version: Literal[1] = 1
    model: ModelConfig
    input: InputShape
    classes: tuple[str, ...] = Field(min_length=2)
    training: DataUse
    recipe: Recipe
    seed: int


@dataclass(frozen=True)
class Checkpoint:
    info: CheckpointInfo
    model: Model
    fingerprints: Fingerprints
    """Of the training images."""


def check_destination(file: Path, *, force: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file} is a folder: name a file, such as {file / 'model.safetensors'}")
    if file.exists() and not force:
        raise InputError(f"{file} exists: choose another name, or replace it with --force")
    check_writable(file)


def save_checkpoint(checkpoint: Checkpoint, file: str | os.PathLike[str], *, force: bool = False) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in checkpoint.model.state_dict().items()}
    tensors[_FINGERPRINTS] = torch.tensor(np.frombuffer(checkpoint.fingerprints.packed(), np.uint8))
    info = checkpoint.info.model_dump_json()
    content = safetensors.torch.save(tensors, {"edgeproof": info, "sha256": _digest(info, tensors)})
    check_destination(Path(file), force=force)
    write_file(Path(file), content)


def load_checkpoint(file: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint, with its model on the CPU and in evaluation mode."""
    file = Path(file)
    if not file.is_file():
        raise InputError(f"{file} is a folder, not a checkpoint" if file.is_dir() else f"{file}: no such file")
    with reading(file, "an edgeproof checkpoint"):
        with safetensors.safe_open(file, "pt") as archive:
            metadata = archive.metadata() or {}
            if "edgeproof" not in metadata:
                raise InputError(f"{file} was not written by `edgeproof train`: it does not describe its model")
            tensors = {name: archive.get_tensor(name).clone() for name in archive.keys()}  # noqa: SIM118
        info = parse_versioned(CheckpointInfo, metadata["edgeproof"], file)
        # safetensors has no checksum, and would load partly zeroed weights without a word.
        if metadata.get("sha256") != _digest(metadata["edgeproof"], tensors):
            raise ValueError("its content does not match its checksum")
        fingerprints = Fingerprints(tensors.pop(_FINGERPRINTS).numpy().tobytes())
        with torch.device("meta"):  # So that the metadata alone cannot claim any memory.
            model = build_model(info.model, info.input, len(info.classes))
        model.load_state_dict(tensors, assign=True)
    return Checkpoint(info, model.eval(), fingerprints)


def _digest(info: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(info.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()
