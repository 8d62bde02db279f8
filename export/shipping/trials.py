"""The three things that a search does with a graph: time it, screen it and train it. Each is done only once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...audit import Screen, Screening
from ...compress import Teacher, TrainingPlan, distil
from ...graph import from_bytes, sweep, to_bytes
from ...runtime.bundle import sha256
from ...runtime.engines import Logits
from ...runtime.images import Batch, Pixels
from ...runtime.progress import Progress
from ..sources import Source
from .candidates import Candidate
from .data import SearchData
from .journal import SearchJournal
from .result import Attempt, label
from .timing import Speed, Timer

_ROWS_AT_ONCE = 256
_SCREENS_AFTER_TRAINING = 1.5
_FIRST_SHARE = 0.6


class Trials:
    def __init__(
        self,
        source: Source,
        data: SearchData,
        timer: Timer,
        screen: Screen,
        journal: SearchJournal,
        seconds: float,
        progress: Progress,
    ) -> None:
        self.source, self.data, self.timer, self.screen = source, data, timer, screen
        self._journal, self._seconds, self._progress = journal, seconds, progress
        self._longest_screen = 0.0

    @property
    def seconds_left(self) -> float:
        return self._seconds - self._journal.seconds

    def seconds_for(self, course: TrainingPlan, *, last: bool) -> float:
        """The time to train for, or 0 if too little is left. Unless it is the `last`, some is kept for another."""
        free = self.seconds_left - _SCREENS_AFTER_TRAINING * self._longest_screen
        if free < course.least_seconds:
            return 0
        return free if last or (1 - _FIRST_SHARE) * free < 1.5 * course.least_seconds else _FIRST_SHARE * free

    def show(self, doing: str) -> None:
        left = f"{self.seconds_left / 60:.0f} min left at most" if self.seconds_left > 30 else "finishing"
        spent = min(self._journal.seconds, self._seconds)
        self._progress("searching", round(spent), round(self._seconds), f"{left}: {doing}")

    def timed(self, candidate: Candidate) -> Attempt:
        self.show(f"timing {label(candidate.plan.name, candidate.tuning)}")
        key, size = self._identify(candidate)
        sweep(size)
        speed = self._journal.recall_or(f"speed {key}", Speed, lambda: self.timer.speed(candidate))
        return Attempt(
            name=candidate.plan.name,
            precision=candidate.plan.precision,
            backend=None if self.timer.simulated else self.timer.backend_of(candidate.plan).name,
            tuning=candidate.tuning,
            bytes=size,
            latency_ms=speed.latency_ms,
            speedup=speed.speedup,
            outcome="slower" if speed.slower else "not needed",
        )

    def screened(self, candidate: Candidate, timed: Attempt) -> Attempt:
        self.show(f"screening {timed.label}")
        start, twin = self._journal.seconds, bool(self.screen.options.threat.eps)
        key = f"screen {self._identify(candidate)[0]}"
        screen = replace(self.screen, retrained=candidate.plan.is_shrunk)
        found = self._journal.recall_or(key, Screening, lambda: screen(self.timer.load(candidate, twin=twin)))
        self._longest_screen = max(self._longest_screen, self._journal.seconds - start)
        figures = {"images": found.images, "accuracies": found.accuracies, "drops": found.drops}
        return timed.model_copy(update=figures | {"outcome": "kept" if found.kept else "rejected"})

    def disturbance(self, exact: Candidate) -> Callable[[Candidate], float]:
        original = self.timer.load(exact)
        return lambda candidate: self.screen.disturbance(self.timer.load(candidate), original)

    def trained(
        self, candidate: Candidate, course: TrainingPlan, seconds: float, teacher: Candidate | None
    ) -> Candidate:
        """It learns from the reference, unless `teacher` is of the original's size and runs here."""
        key, data, reference = f"trained {self._identify(candidate)[0]}", self.data, self.screen.reference
        if teacher and not (teacher.plan.is_shrunk or self.timer.simulated):
            reference = self.timer.load(teacher)
        changes = {"fine_tuned": True, "tuned_in_int8": candidate.plan.precision == "int8"}
        tuning, used = candidate.tuning.model_copy(update=changes), np.zeros(data.to_train_on, bool)

        def take(rows: NDArray[np.int64]) -> tuple[Pixels, NDArray[np.int64]]:
            used[rows] = True
            return data.take_to_train(rows)

        def answers(images: Batch) -> Logits:
            return reference.engine.run(images, reference.draw_path())

        if (kept := self._journal.recall(key)) is None:
            graph = distil(
                candidate.graph,
                Teacher(answers, take, len(used), self.screen.options.threat),
                course,
                paths=self.source.path_input(candidate.plan),
                seconds=seconds,
                progress=lambda done: self.show(f"training {candidate.plan.name}, {done:.0%}"),
            )
            kept = self._journal.keep(key, used.tobytes() + to_bytes(graph))
        else:  # What an earlier run trained on must stay out of the audit too.
            rows = np.flatnonzero(np.frombuffer(kept, bool, len(used)))
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                data.take_to_train(rows[start : start + _ROWS_AT_ONCE])
        return replace(candidate, tuning=tuning, graph=from_bytes(kept[len(used) :]))

    def _identify(self, candidate: Candidate) -> tuple[str, int]:
        """A key for the graph on its engine, and its size in bytes."""
        content = to_bytes(candidate.graph)
        return f"{candidate.plan.name} {self.timer.backend_of(candidate.plan).name} {sha256(content)}", len(content)
