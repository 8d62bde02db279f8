"""Dynamic batching. Whatever arrives while the engine is busy is its next batch, so a lone request never waits."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..engines import Logits
from ..errors import describe
from ..images import Batch
from .metrics import Metrics

Answer = tuple[Logits, float]
"""A request's logits, and the seconds that the engine took over the batch that held it."""


class UnavailableError(Exception):
    """The error for a request that the server has no room for now, or on which its engine failed."""


class Batcher:
    """A queue that batches requests. All but the engine's call runs on the event loop, so nothing needs a lock."""

    def __init__(self, run: Callable[[Batch], Logits], metrics: Metrics, *, max_batch: int, max_queue: int) -> None:
        self._run, self._metrics, self._max_batch, self.max_queue = run, metrics, max_batch, max_queue
        self._waiting: dict[asyncio.Future[Answer], Batch] = {}
        self._queued = 0
        self._thread = ThreadPoolExecutor(1, "engine")
        self._worker: asyncio.Task[None] | None = None
        self.healthy = True
        """False while the engine's latest call has failed."""
        metrics.queued.set_function(lambda: self._queued)

    async def submit(self, images: Batch) -> Answer:
        if self._queued + len(images) > self.max_queue:
            raise UnavailableError("the queue is full")
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = images
        self._queued += len(images)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        try:
            return await answer
        finally:
            if answer in self._waiting:  # It was cancelled, so nobody waits for it.
                self._queued -= len(self._waiting.pop(answer))

    async def _drain(self) -> None:
        while self._waiting:
            jobs, size = [], 0
            for answer, images in self._waiting.items():
                if jobs and size + len(images) > self._max_batch:
                    break
                jobs.append((images, answer))
                size += len(images)
            for _, answer in jobs:
                del self._waiting[answer]
            self._queued -= size
            await self._answer(jobs)

    async def _answer(self, jobs: list[tuple[Batch, "asyncio.Future[Answer]"]]) -> None:
        batch = np.concatenate([images for images, _ in jobs])
        try:
            logits, seconds = await asyncio.wrap_future(self._thread.submit(self._timed, batch))
        except Exception as error:
            self.healthy = False
            for _, answer in jobs:
                if not answer.done():
                    answer.set_exception(UnavailableError(f"the engine failed: {describe(error)}"))
            return
        self.healthy = self.healthy or len(batch) > 0
        self._metrics.batch_images.observe(len(logits))
        self._metrics.engine_seconds.observe(seconds)
        start = 0
        for images, answer in jobs:
            if not answer.done():
                answer.set_result((logits[start : start + len(images)], seconds))
            start += len(images)

    def _timed(self, images: Batch) -> Answer:
        start = time.perf_counter()
        return self._run(images), time.perf_counter() - start
