"""Reading `evidence.npz`, a few rows at a time."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from pydantic import Field

from .engines import EngineIdentity
from .errors import reading
from .images import Batch, batches
from .migrations import parse_versioned
from .schema import InputShape, Record, Sha256
from .terms import CheckName, DataSummary, Terms
from .verdict import Drop

__all__ = ["as_batches", "logits_name", "rows_at_once"]

_KIND = "an audit's evidence"
_LARGEST_READ = 2**28
_PIXELS_AT_ONCE = 2**18


class AuditedModel(Record):
    name: str
    sha256: Sha256
    engine: EngineIdentity | None = None
    drops: dict[CheckName, Drop] = Field(default_factory=dict)


class RecordedAudit(Record):
    """The part of an audit's result that a replay needs."""

    format_version: Literal[1, 2]
    samples: int = Field(ge=1)
    terms: Terms
    data: str
    data_summary: DataSummary | None = None
    engine: EngineIdentity
    reference: AuditedModel
    candidates: tuple[AuditedModel, ...]


def read_audit(file: Path) -> RecordedAudit:
    with reading(file, _KIND), zipfile.ZipFile(file) as archive:
        if archive.getinfo("audit.npy").file_size > _LARGEST_READ:
            raise ValueError("its description is over 256 MiB")
        with archive.open("audit.npy") as member:
            return parse_versioned(RecordedAudit, str(npy.read_array(member)), file)


def logits_name(variant: str) -> str:
    """Name the array that holds the responses of a variant that passed."""
    return f"logits_{variant}"


def has_array(file: Path, name: str) -> bool:
    with reading(file, _KIND), zipfile.ZipFile(file) as archive:
        return f"{name}.npy" in archive.namelist()


def rows_at_once(shape: InputShape) -> int:
    return max(1, _PIXELS_AT_ONCE // (shape.height * shape.width))


def as_batches(shape: InputShape, images: NDArray[Any], examples: NDArray[Any] | None = None) -> list[Batch]:
    """Turn some stored images, and then each model's examples of them, into what an engine takes."""
    stacks = [images, *(() if examples is None else examples.swapaxes(0, 1))]
    return [next(batches(stack, shape, len(stack))) for stack in stacks]


def read_pieces(file: Path, audited: RecordedAudit, shape: InputShape) -> Iterator[list[Batch]]:
    """Read the sample a few images at a time, each piece as `as_batches` gives it."""
    sizes = {"images": shape.hwc, "examples": (1 + len(audited.candidates), *shape.hwc)}
    names = list(sizes)[: 1 + (audited.terms.eps is not None)]
    readers = (read_rows(file, name, (audited.samples, *sizes[name]), rows_at_once(shape)) for name in names)
    return (as_batches(shape, *arrays) for arrays in zip(*readers, strict=True))


def read_rows(file: Path, name: str, shape: tuple[int, ...], rows: int) -> Iterator[NDArray[Any]]:
    """Read one array, which must have that shape, in pieces of `rows`."""
    with reading(file, _KIND), zipfile.ZipFile(file) as archive, archive.open(f"{name}.npy") as member:
        npy.read_magic(member)
        found, by_column, dtype = npy.read_array_header_1_0(member)
        row_size = math.prod(shape[1:]) * dtype.itemsize
        if found != shape or by_column or dtype.kind not in "iuf" or rows * row_size > _LARGEST_READ:
            raise ValueError(f"its {name} are {dtype} {found}, where numbers of shape {shape} belong")
        for start in range(0, shape[0], rows):
            count = min(rows, shape[0] - start)
            yield np.frombuffer(member.read(count * row_size), dtype).reshape(count, *shape[1:])
