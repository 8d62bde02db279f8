"""Each finished chunk, on disk: an interrupted audit resumes from these, and the evidence is put together from them."""

import hashlib
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.atomic import replacing
from .checks import Results
from .sampling import Chunk


class Journal:
    def __init__(self, out: Path, identity: str, models: int) -> None:
        """Open the journal of `identity`, which holds all that a chunk's results depend on besides its images."""
        self._folder = out / f"unfinished-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        self._models = models
        self._files: list[Path] = []
        self.resumed = 0
        """How many images an earlier run had measured."""

    def recall(self, chunk: Chunk) -> Sequence[Results]:
        """Read each model's results, or nothing if the chunk was not kept or its file is damaged."""
        try:
            with (file := self._file(chunk)).open("rb") as stream, np.load(stream) as saved:
                names = [[key for key in saved if key.startswith(f"{n}:")] for n in range(self._models)]
                measured = [Results.from_arrays({key.partition(":")[2]: saved[key] for key in own}) for own in names]
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return ()
        self._files.append(file)
        self.resumed += len(chunk)
        return measured

    def keep(self, chunk: Chunk, measured: Sequence[Results]) -> None:
        arrays: Any = {f"{n}:{key}": rows for n, own in enumerate(measured) for key, rows in own.as_arrays().items()}
        with replacing(file := self._file(chunk)) as stream:
            np.savez(stream, indices=chunk.indices, images=chunk.pixels, **arrays)
        self._files.append(file)

    def indices(self) -> NDArray[np.int64]:
        return np.concatenate(list(self._read("indices")))

    def images(self) -> Iterator[NDArray[np.uint8]]:
        return self._read("images")

    def examples(self, check: str) -> Iterator[NDArray[Any]]:
        """Read a check's examples, with an array for each chunk that is laid out (image, model, ...)."""
        columns = (self._read(f"{number}:{check}/examples") for number in range(self._models))
        return (np.stack(parts, axis=1) for parts in zip(*columns, strict=True))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, chunk: Chunk) -> Path:
        return self._folder / f"{chunk.digest}.npz"

    def _read(self, name: str) -> Iterator[NDArray[Any]]:
        for file in self._files:
            with np.load(file) as arrays:
                yield arrays[name]
