"""The three things that a search does with a graph: time it, screen it and train it. The journal keeps each result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from ...audit import ModelUnderTest, Options, Screen, Screening
from ...compress import Teacher, TrainingPlan, distil, layer_blocks, multiplications
from ...graph import ModelFile, UnsupportedError, from_bytes, sweep, to_bytes, with_shapes
from ...runtime.engines import Backend, nearest_here
from ...runtime.errors import InputError
from ...runtime.images import Pixels
from ...runtime.manifest import REFERENCE, Tuning
from ...runtime.progress import Progress
from ...runtime.timing import time_engines
from ..sources import Source
from ..variants import ALWAYS, VariantPlan
from .candidates import Candidate
from .data import SearchData
from .journal import SearchJournal
from .limits import Limits
from .result import Attempt, label

GAIN = 1.05
"""A smaller one may be the timing's noise."""

_FULL_BATCH = 32
_COSTS = {"fp32": 1, "fp16": 0.5, "bf16": 0.5, "int8": 0.25}
_ROWS_AT_ONCE = 256
_SCREENS_AFTER_TRAINING = 1.5
_FIRST_SHARE = 0.6


@dataclass(frozen=True)
class _Speed:
    latency_ms: float | None
    speedup: float
    slower: bool
    """Whether it is no faster than `fp32` for one image, by which the runtime chooses what to serve."""


@dataclass
class Workbench:
    source: Source
    data: SearchData
    asked: Options
    backends: Sequence[type[Backend]]
    simulated: bool
    """Whether the one backend stands in for a target that does not run here."""
    limits: Limits
    journal: SearchJournal
    minutes: float
    progress: Progress

    def __post_init__(self) -> None:
        self.seconds, self._longest_screen = 60 * self.minutes, 0.0
        reference, self.original = (Candidate(plan, Tuning(), self.source.graph(plan)) for plan in ALWAYS)
        fastest = self.journal.recall_or("engine", str, self._fastest_backend)
        self.backend = next(backend for backend in self.backends if backend.name == fastest)
        """The fastest for `fp32`, which runs every graph that has no target."""
        self._own = nearest_here(self.backend)
        """That which runs the float graphs that others are only compared with, which a device is spared."""
        self.fp32_is_allowed = self.limits.allows("fp32", self._identify(self.original)[1])
        self.progress("searching", 0, round(self.seconds), f"screening {REFERENCE}")
        try:
            model, classes = self.load(reference, self._own, twin=self.asked.attacked), self.source.classes
            audited = min(self.asked.samples or self.data.audited, self.data.audited)
            self.screen = Screen(model, self.data.screened, classes, self.asked, self.source.adversarial_eps, audited)
        except UnsupportedError as error:
            raise InputError(f"{error}; so it cannot be attacked, but --checks clean,corruption can ship it") from error

    @property
    def seconds_left(self) -> float:
        return self.seconds - self.journal.seconds

    def seconds_for(self, training: TrainingPlan, *, last: bool) -> float:
        """Allot a time to train for, or 0 if too little is left. Unless it is the `last`, some is kept for another."""
        free = self.seconds_left - _SCREENS_AFTER_TRAINING * self._longest_screen
        if free < training.least_seconds:
            return 0
        return free if last or (1 - _FIRST_SHARE) * free < 1.5 * training.least_seconds else _FIRST_SHARE * free

    def show(self, doing: str) -> None:
        left = f"{self.seconds_left / 60:.0f} min left at most" if self.seconds_left > 30 else "finishing"
        spent = min(self.journal.seconds, self.seconds)
        self.progress("searching", round(spent), round(self.seconds), f"{left}: {doing}")

    def load(self, candidate: Candidate, backend: type[Backend] | None = None, *, twin: bool = False) -> ModelUnderTest:
        """Open a graph on its engine, afresh each time, since a large model's engines would not all fit in memory."""
        file = self._file(candidate)
        model = ModelUnderTest.of(file, file.open(backend or self._backend_of(candidate.plan)), twin=False)
        return replace(model, twin=file.twin()) if twin else model

    def timed(self, candidate: Candidate) -> Attempt:
        self.show(f"timing {label(candidate.plan.name, candidate.tuning)}")
        key, size = self._identify(candidate)
        sweep(size)
        speed = self.journal.recall_or(f"speed {key}", _Speed, partial(self._speed, candidate))
        slower = speed.slower and self.fp32_is_allowed
        return Attempt(
            name=candidate.plan.name,
            precision=candidate.plan.precision,
            backend=None if self.simulated else self._backend_of(candidate.plan).name,
            tuning=candidate.tuning,
            bytes=size,
            latency_ms=speed.latency_ms,
            speedup=speed.speedup,
            outcome="too large" if not self.limits.fits(size) else "slower" if slower else "not needed",
        )

    def screened(self, candidate: Candidate, timed: Attempt) -> Attempt:
        self.show(f"screening {timed.label}")
        start, twin = self.journal.seconds, self.screen.options.attacked
        key, screen = f"screen {self._identify(candidate)[0]}", partial(self.screen, retrained=candidate.plan.is_shrunk)
        judge = self._own if candidate is self.original else None
        found = self.journal.recall_or(key, Screening, lambda: screen(self.load(candidate, judge, twin=twin)))
        self._longest_screen = max(self._longest_screen, self.journal.seconds - start)
        figures = {name: getattr(found, name) for name in ("images", "accuracies", "drops", "collapse")}
        return timed.model_copy(update=figures | {"outcome": "kept" if found.kept else "rejected"})

    def disturbance(self, exact: Candidate) -> Callable[[Candidate], float]:
        original = self.load(exact, self._own)
        return lambda candidate: self.screen.disturbance(self.load(candidate), original)

    def trained(
        self, student: Candidate, training: TrainingPlan, seconds: float, teacher: Candidate | None
    ) -> Candidate:
        """Train a graph to answer as the reference does, or as `teacher` if that has its size and runs here."""
        key, data, used = f"trained {self._identify(student)[0]}", self.data, np.zeros(self.data.to_train_on, bool)

        def take(rows: NDArray[np.int64]) -> tuple[Pixels, NDArray[np.int64]]:
            used[rows] = True
            return data.take_to_train(rows)

        if (kept := self.journal.recall(key)) is None:
            model = (teacher and self._as_teacher(teacher)) or self.screen.reference
            lessons = take, len(used), self.screen.options.threat, self.source.activation
            graph = distil(
                student.graph,
                Teacher(lambda images: model.engine.run(images, model.draw_path()), *lessons),
                training,
                paths=self.source.path_input(student.plan),
                seconds=seconds,
                progress=lambda done: self.show(f"training {student.plan.name}, {done:.0%}"),
            )
            kept = self.journal.keep(key, used.tobytes() + to_bytes(graph))
        else:  # What an earlier run trained on must stay out of the audit too.
            rows = np.flatnonzero(np.frombuffer(kept, bool, len(used)))
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                data.take_to_train(rows[start : start + _ROWS_AT_ONCE])
        changes = {"fine_tuned": True, "tuned_in_int8": student.plan.precision == "int8"}
        return replace(student, tuning=student.tuning.model_copy(update=changes), graph=from_bytes(kept[len(used) :]))

    def _as_teacher(self, candidate: Candidate) -> ModelUnderTest | None:
        plan, backend = candidate.plan, nearest_here(self._backend_of(candidate.plan))
        able = not plan.is_shrunk and backend.deploys(plan.target and plan.target.name, plan.precision)
        return self.load(candidate, backend) if able else None

    def _file(self, candidate: Candidate) -> ModelFile:
        return self.source.file(candidate.plan, candidate.graph)

    def _backend_of(self, plan: VariantPlan) -> type[Backend]:
        return plan.target.backend if plan.target and not self.simulated else self.backend

    def _identify(self, candidate: Candidate) -> tuple[str, int]:
        file = self._file(candidate)
        return f"{file.name} {self._backend_of(candidate.plan).name} {file.identity}", len(file.content)

    def _fastest_backend(self) -> str:
        if len(self.backends) == 1:
            return self.backends[0].name
        first, *others = (self.load(self.original, backend) for backend in self.backends)
        return self.backends[int(np.argmax([1, *(self._against(each, first).speedup for each in others)]))].name

    def _speed(self, candidate: Candidate) -> _Speed:
        if self.simulated:
            speedup = _arithmetic(self.original) / _arithmetic(candidate)
            return _Speed(None, speedup, speedup < 1)
        if candidate is self.original:
            (times,) = time_engines([(self._fp32.engine, self._fp32.paths, 1)], self.source.shape, reported=True)
            return _Speed(times.median_ms, 1, False)
        return self._against(self.load(candidate), self._fp32)

    @cached_property
    def _fp32(self) -> ModelUnderTest:
        return self.load(self.original)

    def _against(self, model: ModelUnderTest, baseline: ModelUnderTest) -> _Speed:
        """Time a model against a baseline, for one image and for a batch."""
        sizes, shape = (1, min(_FULL_BATCH, model.engine.max_batch)), self.source.shape
        cases = ([(each.engine, each.paths, size) for each in (model, baseline)] for size in sizes)
        pairs = [time_engines(pair, shape, reported=not number) for number, pair in enumerate(cases)]
        alone, batched = (ours.speedup_over(theirs) for ours, theirs in pairs)
        return _Speed(pairs[0][0].median_ms, math.sqrt(alone * batched), alone < GAIN)


def _arithmetic(candidate: Candidate) -> float:
    """Count a graph's multiplications, weighted by the width of their numbers, to order an untimed search."""
    exact, blocks = with_shapes((candidate.exact or candidate).graph), len(candidate.tuning.float_blocks)
    in_float = blocks and blocks / len(layer_blocks(exact))
    work = max(1, sum(map(multiplications, exact.graph)))
    return work * (in_float + (1 - in_float) * _COSTS[candidate.plan.precision])
