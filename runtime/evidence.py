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

from .errors import reading
from .migrations import parse_versioned
from .schema import Record, Sha256
from .terms import DataSummary, Terms

_KIND = "an audit's evidence"
_LARGEST_READ = 2**28


class AuditedModel(Record):
    name: str
    sha256: Sha256


class RecordedAudit(Record):
    """The part of an audit's result that a replay needs."""

    format_version: Literal[1, 2]
    samples: int = Field(ge=1)
    terms: Terms
    data_summary: DataSummary | None = None
    reference: AuditedModel
    candidates: tuple[AuditedModel, ...]


def read_audit(file: Path) -> RecordedAudit:
    with reading(file, _KIND), zipfile.ZipFile(file) as archive:
        if archive.getinfo("audit.npy").file_size > _LARGEST_READ:
            raise ValueError("its description is over 256 MiB")
        with archive.open("audit.npy") as member:
            return parse_versioned(RecordedAudit, str(npy.read_array(member)), file)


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
