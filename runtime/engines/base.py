"""The interface that every backend implements."""

import time
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..errors import RequirementError
from ..images import Batch
from ..patches import PatchSearch, try_patches
from ..paths import EulerPath, Paths
from ..probes import probe_images
from ..schema import InputShape, Precision, Record

Logits = NDArray[np.float32]


class EngineIdentity(Record):
    """Everything besides the file that an engine's answers may depend on."""

    backend: str
    version: str
    processor: str

    def __str__(self) -> str:
        return f"{self.backend} backend {self.version} on {self.processor}"


class Engine(ABC):
    """One graph, ready to run."""

    classes: int
    min_batch: int
    max_batch: int
    few_sizes = False
    """Whether each batch size has a cost of its own to set up, so that batches are padded to a power of two."""

    @property
    @abstractmethod
    def runs_on(self) -> EngineIdentity: ...

    @abstractmethod
    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        """Run from `min_batch` to `max_batch` contiguous images, and return a new array."""

    def run(self, images: Batch, path: EulerPath | None = None) -> Logits:
        """Compute logits for any number of images, split or padded to the sizes that the engine takes."""
        if self.min_batch <= len(images) <= self.max_batch and not self.few_sizes:
            return self._run_batch(np.ascontiguousarray(images), path)
        logits = np.empty((len(images), self.classes), np.float32)
        for start in range(0, len(images), self.max_batch):
            chunk = images[start : start + self.max_batch]
            count = len(chunk)
            size = min(self.max_batch, 1 << (count - 1).bit_length()) if self.few_sizes else count
            if count < (size := max(size, self.min_batch)):
                chunk = np.resize(chunk, (size, *chunk.shape[1:]))
            logits[start : start + count] = self._run_batch(np.ascontiguousarray(chunk), path)[:count]
        return logits

    def run_each(self, images: Batch, paths: NDArray[np.int64] | None = None) -> Logits:
        """Compute each image's logits in a call of its own, and on its own row of any `paths`."""
        rows = [self.run(image[None], None if paths is None else paths[row]) for row, image in enumerate(images)]
        return np.concatenate(rows) if rows else np.empty((0, self.classes), np.float32)

    def search(self, search: PatchSearch) -> Batch:
        """Try patches on examples, and return the most harmful of each."""
        return try_patches(self.run, search)

    def time_turn(
        self, shape: InputShape, paths: Paths | None, *, size: int, seconds: float, most: int | None, number: int
    ) -> list[float]:
        """Time calls with `size` images for `seconds`, or until there are `most`, and list their milliseconds."""
        images, rng, calls = np.resize(probe_images(shape), (size, *shape.chw)), np.random.default_rng(number), []
        if not number:  # The first call at a size may compile the graph.
            self.run(images, paths.first if paths else None)
        end = time.perf_counter() + seconds
        while not calls or (time.perf_counter() < end and len(calls) != most):
            calls.append(self.latency_ms(images, paths.draw(rng) if paths else None))
        return calls

    def latency_ms(self, images: Batch, path: EulerPath | None = None) -> float:
        """Time one call with these images."""
        start = time.perf_counter()
        self.run(images, path)
        return 1000 * (time.perf_counter() - start)


class Backend(Engine):
    """A kind of engine on one machine, for a bundle's graphs."""

    name: ClassVar[str]
    is_target: ClassVar[bool] = True
    """Whether variants are made for it, under its name."""
    simulates: ClassVar[bool] = True
    """Whether it computes correctly, if slowly, the variants that it does not deploy."""
    formats: ClassVar[tuple[str, ...]] = ("onnx",)
    triton_backend: ClassVar[str] = "onnxruntime"

    @abstractmethod
    def __init__(
        self, model: bytes, *, threads: int | None = None, save_memory: bool = False, simulated: bool = False
    ) -> None:
        """Load a graph. A `simulated` one is made for another engine, and is to be computed as it is written."""

    @classmethod
    @abstractmethod
    def identity(cls) -> EngineIdentity:
        """Identify the engine, or raise `RequirementError`, with the cause, if it cannot run here."""

    @classmethod
    def obstacle(cls) -> str | None:
        """Say why this backend cannot run here."""
        try:
            cls.identity()
        except RequirementError as error:
            return str(error)
        return None

    @classmethod
    def deploys(cls, target: str | None, precision: Precision) -> bool:
        """Tell whether this is a backend that such a variant was made for."""
        return target in (None, cls.name)

    @classmethod
    def triton_settings(cls, precision: Precision, largest: tuple[int, ...] | None) -> list[str]:
        """Give the lines of a `config.pbtxt` that make Triton run a variant which was made for this backend.

        `largest` is the shape of the largest batch that Triton will gather, or None if the batch size is fixed.
        """
        return ["instance_group { kind: KIND_CPU }"]

    @property
    def runs_on(self) -> EngineIdentity:
        return self.identity()
