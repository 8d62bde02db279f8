"""The images that have been measured so far. Each process takes a chunk at a time, and all get every result."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from ..runtime.errors import InputError
from ..runtime.progress import Progress
from ..runtime.records import METHOD
from ..train import ProcessGroup
from .attacks.signs import signs_shown
from .checks import Job, Results, measure
from .journal import Journal
from .models.model import ModelUnderTest
from .sampling import Chunk, chunk_size
from .trial import Trial
from .verdict.compare import Comparison, compare


class MeasuredImages:
    def __init__(
        self, trial: Trial, feeding: str, out: Path | None, processes: ProcessGroup, progress: Progress
    ) -> None:
        options, models = trial.options, trial.models
        self.options, self.images, self._trial = options, trial.images.again(), trial
        self._processes, self._progress = processes, progress
        self._results: list[Results] = []
        files = [(model.sha256, model.engine.runs_on, model.twin is None, model.masked) for model in models], feeding
        method = version("edgeproof"), METHOD, options.terms, options.attacks, options.seed
        identity = json.dumps([files, method], default=str)
        judging = trial.sizes, options.allow_missing_classes, [model.doubts for model in models], bool(trial.published)
        self._agree(f"{identity} {judging}", "files, engines and options")
        self.journal = out and Journal(out, f"{identity} {trial.published and trial.published.folder}", len(models))

    def compare(self) -> Comparison:
        classes = replace(self._trial.classes, copies=self.images.copies)
        return compare(self._trial.models, self._grow, self.options.terms, self._trial.sizes, classes)

    @property
    def _done(self) -> int:
        return len(self._results[0].labels) if self._results else 0

    def _grow(self, size: int) -> Sequence[Results]:
        images, waiting = self.images, list[Chunk]()

        def fill() -> list[str]:
            while len(waiting) < self._processes.size and (
                chunk := images.take(min(chunk_size(images.shape), size - images.taken))
            ):
                waiting.append(chunk)
            return [chunk.digest for chunk in waiting]

        self._trial.forecast.begin(self._done, size)
        while self._agree(self._processes.each(fill), "images"):
            done, first = self._done, waiting[0]
            if recalled := self._recall(first):
                self._add(recalled)
                del waiting[0]
            else:
                del waiting[: self._measure(waiting, size)]
            self._trial.forecast.advance(self._done, 0 if recalled else self._done - done)
            self._announce(size)
        return self._results

    def _measure(self, chunks: Sequence[Chunk], size: int) -> int:
        """Returns how many it has added. Those after a chunk that makes a model suspect must be measured again."""
        suspects, announce = self._suspects(), partial(self._announce, size)
        models = [replace(model, masked=True) if model in suspects else model for model in self._trial.models]
        own = chunks[self._processes.rank : self._processes.rank + 1]
        jobs = [Job(models, chunk, self.options, 0, self._trial.published, announce) for chunk in own]
        found = self._processes.gathered(lambda: list(map(measure, jobs)))
        for count, (chunk, (results,)) in enumerate(zip(chunks, found, strict=False)):
            if self._suspects() != suspects:
                return count
            self._keep(chunk, results)
            self._add(results)
        return len(chunks)

    def _recall(self, chunk: Chunk) -> Sequence[Results] | None:
        return self._processes.from_leader(lambda: self.journal and self.journal.recall(chunk))

    def _keep(self, chunk: Chunk, results: Sequence[Results]) -> None:
        self._processes.from_leader(lambda: self.journal and self.journal.keep(chunk, results))

    def _add(self, more: Sequence[Results]) -> None:
        self._results = list(map(Results.joined, zip(*filter(None, (self._results, more)), strict=True)))

    def _suspects(self) -> set[ModelUnderTest]:
        """A model whose images so far show a sign that its attack is failing meets the slower attacks from now on."""
        attacked = zip(self._trial.models, (results.adversarial for results in self._results), strict=False)
        return {model for model, found in attacked if found and any(signs_shown(model.name, found.signs))}

    def _agree(self, own: Sequence[str], what: str) -> Sequence[str]:
        if any(other != own for other in self._processes.gathered(lambda: own)):
            raise InputError(f"the processes do not all have the same {what}, so they cannot share one audit")
        return own

    def _announce(self, size: int, model: ModelUnderTest | None = None, stage: str = "") -> None:
        detail = f"{model.name}: {stage}" if model else ""
        self._progress("auditing", self._done, min(size, self.images.expected(self._trial.share_new)), detail)
