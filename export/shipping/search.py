"""The one loop of a search: time each candidate that a stage proposes, screen it, and keep the fastest that holds."""

import math
from collections.abc import Callable, Iterable, Iterator

from ...runtime.progress import Remark
from ...runtime.schema import Precision
from .candidates import Candidate
from .result import Attempt, SearchResult, label
from .workbench import GAIN, Workbench

Proposer = Callable[[], Iterator[Candidate]]
"""A stage. It proposes candidates one at a time, and can read the outcome of each before it proposes the next."""


class Search:
    def __init__(self, bench: Workbench, remark: Remark) -> None:
        """Start from `fp32`, which is the best until something faster is kept."""
        self.bench, self.limits, self._remark = bench, bench.limits, remark
        self.best = bench.screened(bench.original, bench.timed(bench.original))
        self.attempts = {self.best.label: self.best}
        """By label. Those that were screened are in that order."""
        self.finalists: list[tuple[Candidate, Attempt]] = []
        """The fastest kept variant of each size, from the original's to the winner's. It is empty if `fp32` won."""
        self._by_precision: dict[Precision, tuple[Candidate, Attempt]] = {}
        self.notes: list[str] = []

    def run(self, stages: Iterable[Proposer]) -> SearchResult:
        for candidate in (candidate for stage in stages for candidate in stage()):
            if not (timed := self.attempt(candidate)).drops:
                del self.attempts[timed.label]
                self.attempts[timed.label] = screened = self.bench.screened(candidate, timed)
                self._remark(screened.in_words)
                if screened.outcome == "kept" and self.bench.simulated and candidate.plan.target:
                    self._by_precision[screened.precision] = candidate, screened
                if screened.outcome == "kept" and self.would_win(timed):
                    larger = [finalist for finalist in self.finalists if finalist[0].size > candidate.size]
                    self.best, self.finalists = screened, [*larger, (candidate, screened)]
            if self.is_fast_enough(self.best):
                break
        screen, attempts = self.bench.screen, tuple(self.attempts.values())
        return SearchResult(images=screen.images, reference=screen.accuracies, attempts=attempts, winner=self.best)

    @property
    def for_the_device(self) -> list[tuple[Candidate, Attempt]]:
        """The winner of a search that could time nothing, and the last kept variant in each other precision."""
        rivals = (kept for precision, kept in self._by_precision.items() if precision != self.best.precision)
        return [*self.finalists[-1:], *rivals]

    def attempt(self, candidate: Candidate) -> Attempt:
        """Give what is known of a candidate, and time it if that is nothing yet."""
        if (name := label(candidate.plan.name, candidate.tuning)) not in self.attempts:
            self.attempts[name] = self.bench.timed(candidate)
        return self.attempts[name]

    def is_fast_enough(self, attempt: Attempt) -> bool:
        return self.is_allowed(attempt) and (attempt.latency_ms or math.inf) <= (self.limits.max_latency or 0)

    def is_allowed(self, attempt: Attempt) -> bool:
        return self.limits.allows(attempt.precision, attempt.bytes)

    def would_win(self, timed: Attempt, gain: float = GAIN) -> bool:
        """Tell whether a candidate would replace the best so far, if it were kept."""
        better = (
            self.is_fast_enough(timed) or timed.speedup > gain * self.best.speedup or not self.is_allowed(self.best)
        )
        return better and timed.outcome != "slower" and self.is_allowed(timed)
