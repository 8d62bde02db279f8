"""Each finished chunk, on disk: an interrupted audit resumes from these, and the evidence is put together from them."""

import hashlib
import shutil
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.atomic import replacing
from .sampling import Chunk
from .tally import Values


class Journal:
    def __init__(self, out: Path, identity: str, subjects: int) -> None:
        """`identity` holds everything besides the images that a chunk's results depend on."""
        self._folder = out / f"unfinished-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        self._subjects = subjects
        self._files: list[Path] = []
        self.resumed = 0
        """How many images an earlier run had measured."""

    def recall_or(self, chunk: Chunk, measure: Callable[[], Sequence[Values]]) -> Sequence[Values]:
        shared = {"indices": chunk.indices, "images": chunk.pixels, "labels": chunk.labels.numpy()}
        file = self._folder / f"{hashlib.sha256(b''.join(a.tobytes() for a in shared.values())).hexdigest()[:32]}.npz"
        self._files.append(file)
        try:
            measured = self._read(file)
            self.resumed += len(chunk)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # Not there yet, or damaged: measure it again.
            measured = measure()
            arrays: Any = {
                f"{number}:{name}": rows for number, own in enumerate(measured) for name, rows in own.items()
            }
            with replacing(file) as stream:
                np.savez(stream, **shared, **arrays)
        return measured

    def shared(self, name: str) -> Iterator[NDArray[Any]]:
        """The chunks' `indices`, `images` or `labels`."""
        for file in self._files:
            with np.load(file) as arrays:
                yield arrays[name]

    def by_subject(self, name: str) -> Iterator[NDArray[Any]]:
        """For each chunk, an array laid out (image, subject, ...)."""
        columns = (self.shared(f"{number}:{name}") for number in range(self._subjects))
        return (np.stack(parts, axis=1) for parts in zip(*columns, strict=True))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self, file: Path) -> list[Values]:
        with file.open("rb") as stream, np.load(stream) as arrays:
            return [
                {key.partition(":")[2]: arrays[key] for key in arrays if key.startswith(f"{number}:")}
                for number in range(self._subjects)
            ]
