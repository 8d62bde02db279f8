"""A safetensors file that describes itself and carries a checksum. Reading one runs no code."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from ..runtime.atomic import write_file
from ..runtime.errors import InputError, reading
from ..runtime.migrations import R, parse_versioned
from ..runtime.schema import Record


def write_tensors(file: Path, record: Record, tensors: Mapping[str, Tensor]) -> None:
    stored, text = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, record.model_dump_json()
    write_file(file, safetensors.torch.save(stored, {"edgeproof": text, "sha256": _digest(text, stored)}))


def read_tensors(file: Path, kind: type[R], in_words: str) -> tuple[R, dict[str, Tensor]]:
    with reading(file, in_words):
        with safetensors.safe_open(file, "pt") as archive:
            metadata = archive.metadata() or {}
            if "edgeproof" not in metadata:
                raise InputError(f"{file} was not written by `edgeproof train`: it does not describe its model")
            tensors = {name: archive.get_tensor(name).clone() for name in archive.keys()}  # noqa: SIM118
        record = parse_versioned(kind, metadata["edgeproof"], file)
        # safetensors has no checksum, and would load partly zeroed weights without a word.
        if metadata.get("sha256") != _digest(metadata["edgeproof"], tensors):
            raise ValueError("its content does not match its checksum")
    return record, tensors


def _digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()
