"""The interface that every backend implements."""

import time
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from ..images import Batch
from ..manifest import EulerPath, Target
from ..schema import Record

Logits = NDArray[np.float32]


class EngineIdentity(Record):
    """Everything besides the file that an engine's answers may depend on."""

    backend: str
    version: str
    processor: str


class Engine(ABC):
    """One graph, loaded on one backend."""

    target: Target
    """The target whose variants this backend runs as they are deployed."""
    classes: int
    min_batch: int
    max_batch: int

    @abstractmethod
    def __init__(self, model: bytes, *, threads: int | None = None) -> None: ...

    @classmethod
    @abstractmethod
    def identity(cls) -> EngineIdentity: ...

    @abstractmethod
    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        """Run from `min_batch` to `max_batch` contiguous images, and return a new array."""

    def run(self, images: Batch, path: EulerPath | None = None) -> Logits:
        """Logits for any number of images, split or padded to the sizes that the engine takes."""
        logits = np.empty((len(images), self.classes), np.float32)
        for start in range(0, len(images), self.max_batch):
            chunk = images[start : start + self.max_batch]
            count = len(chunk)
            if count < self.min_batch:
                chunk = np.resize(chunk, (self.min_batch, *chunk.shape[1:]))
            logits[start : start + count] = self._run_batch(np.ascontiguousarray(chunk), path)[:count]
        return logits

    def latency_ms(self, images: Batch, path: EulerPath | None = None) -> float:
        """The time of one call with these images."""
        start = time.perf_counter()
        self.run(images, path)
        return 1000 * (time.perf_counter() - start)
