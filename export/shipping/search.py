"""One search over precision, Euler steps, resolution and width: what needs no training first, then what does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from ...compress import FEWER_STEPS, ROUNDING, SHRINKING, Samples, TrainingPlan
from ...graph import UnsupportedError
from ...runtime.errors import EdgeproofError
from ...runtime.manifest import Tuning
from ...runtime.progress import Remark
from ..targets import Target
from ..variants import VariantPlan
from .candidates import FLOAT, Body, Candidate, Format
from .result import Attempt, SearchResult
from .shrinking import smaller_copies, why_not_shrink
from .timing import GAIN
from .trials import Trials

_STEPS = (1, 2, 3, 5, 10)
_GAIN_WORTH_TRAINING = 1.1
_TIMING_IMAGES = 4
_BEYOND_ROUNDING = 4
"""A drop of this many times the limit is not the rounding's fault."""
_FAR = 2
"""After a trained copy that drops this many times the limit, only the least changed one has much of a chance."""
_BY_CHANGE = ("fp32", "fp16", "bf16", "int8")


@dataclass(frozen=True, eq=False)
class _Entry:
    candidate: Candidate
    timed: Attempt
    remedies: Iterator[Candidate] | None = None
    """Those that are left, if it is a remedy itself."""


@dataclass(frozen=True, eq=False)
class _Student:
    """A graph that training may bring within the limit."""

    candidate: Candidate
    timed: Attempt
    """That of its fastest variant."""
    course: TrainingPlan


class Search:
    def __init__(self, trials: Trials, max_latency: float | None, remark: Remark) -> None:
        self._trials, self._max_latency, self._remark = trials, max_latency, remark
        self._attempts: dict[str, Attempt] = {}
        self._students: list[_Student] = []
        self._formats: list[Format] = []
        """Those in which the original is faster than in FP32, the fastest first."""
        self._missed_by_far = False
        """Of the last graph that was screened."""
        self._stressed = cache(partial(trials.data.stressed, trials.screen.reference, trials.screen.options.threat))
        self.ladder: list[tuple[Candidate, Attempt]] = []
        """The fastest kept variant of each size, from the original's to the winner's. It is empty if `fp32` won."""
        self.notes: list[str] = []

    def run(self, targets: Sequence[Target]) -> SearchResult:
        """Without `targets`, only `fp32` is screened."""
        trials = self._trials
        self._fp32 = trials.screened(trials.timer.baseline, trials.timed(trials.timer.baseline))
        self._attempts[self._fp32.label] = self._fp32
        if targets and not self._is_fast_enough(self._best):
            self._without_training(targets)
            try:
                self._with_training()
            except UnsupportedError as error:
                self.notes.append(f"nothing was trained: {error}")
        screen, attempts = trials.screen, tuple(self._attempts.values())
        return SearchResult(images=screen.images, reference=screen.accuracies, attempts=attempts, winner=self._best)

    @property
    def _best(self) -> Attempt:
        return self.ladder[-1][1] if self.ladder else self._fp32

    def _without_training(self, targets: Sequence[Target]) -> None:
        original, source = self._body(self._trials.timer.baseline), self._trials.source
        usual = (lambda target: target.precisions) if self._trials.timer.simulated else Target.usual_precisions
        entries = self._entries(original, [(precision, target) for target in targets for precision in usual(target)])
        self._formats = [(entry.candidate.plan.precision, entry.candidate.plan.target) for entry in entries]
        plans = (VariantPlan(steps=steps) for steps in _STEPS if steps < (source.steps or 0))
        grids = [self._body(Candidate(plan, Tuning(), source.graph(plan))) for plan in plans]
        entries_of = cache(lambda body: entries if body is original else self._entries(body, [*self._formats, FLOAT]))
        for body in (original, *reversed(grids)) if self._max_latency else ():
            enough = (entry for entry in entries_of(body) if self._is_fast_enough(entry.timed))
            if self._descend(body, sorted(enough, key=lambda entry: _BY_CHANGE.index(entry.timed.precision))):
                return
        any(self._descend(grid, entries_of(grid)) for grid in grids if self._trials.seconds_left > 0)
        self._descend(original, entries)  # However short the time, so that there is a result.

    def _with_training(self) -> None:
        """From the middle outwards, since the less a graph was changed, the less there is to repair."""
        if self._is_fast_enough(self._best):
            return
        self._students = [*(self._students if self._trials.data.to_train_on else ()), *self._shrunk()]
        untried, last = False, 0.0
        while students := [each for each in self._students if self._beats_best(each.timed, _GAIN_WORTH_TRAINING)]:
            students.sort(key=lambda each: each.timed.speedup)
            enough = [each for each in students if self._is_fast_enough(each.timed)]
            quick = [each for each in students if each.course is ROUNDING]
            near = min(students, key=lambda s: abs(s.timed.speedup - last)) if last else students[len(students) // 2]
            self._students.remove(student := (enough[:1] or quick[-1:] or [near])[0])
            if not (seconds := self._trials.seconds_for(student.course, last=len(students) == 1)):
                untried = True
                continue
            # The original's fastest kept variant answers almost as it does, and leaves more time for learning.
            teacher = self.ladder[0][0] if self.ladder and student.course is SHRINKING else None
            trained = self._trials.trained(student.candidate, student.course, seconds, teacher)
            last = last if student.course is ROUNDING else student.timed.speedup
            if student.course is ROUNDING:
                self._screen(_Entry(trained, self._trials.timed(trained)))
            elif not self._descend(body := self._body(trained), self._entries(body, self._hopeful_formats())):
                self._students = [s for s in self._students if s.course is ROUNDING or s.timed.speedup < last]
                last = 1 if self._missed_by_far else last
            if self._is_fast_enough(self._best):
                return
        if untried:
            self.notes.append("the time ran out before every faster candidate was trained: --minutes gives it more")

    def _shrunk(self) -> Iterator[_Student]:
        trials, data = self._trials, self._trials.data
        if trials.source.steps:  # Its steps share their weights, and its norms mix their channels.
            return
        if reason := why_not_shrink(trials):
            self.notes.append(f"the model was not shrunk, since {reason}")
            return
        trials.show("ranking the channels")
        for copy in smaller_copies(trials.timer.baseline, trials.source.shape, Samples(data.clean)):
            rough = Body(copy, None, data.clean[:_TIMING_IMAGES], lambda: data.clean[:_TIMING_IMAGES])
            yield _Student(copy, trials.timed(rough.variant(self._hopeful_formats()[0])), SHRINKING)

    def _hopeful_formats(self) -> list[Format]:
        """A precision that costs even the original too much would cost a smaller copy no less."""
        names = {VariantPlan(*form).name for form in self._formats}
        own = [attempt for attempt in self._attempts.values() if attempt.name in names]
        rejected, kept = ({a.precision for a in own if a.outcome == outcome} for outcome in ("rejected", "kept"))
        return [*(form for form in self._formats if form[0] not in rejected - kept), FLOAT]

    def _descend(self, body: Body, entries: Sequence[_Entry]) -> bool:
        """Screens these variants of one body in turn, and the remedies of its first INT8 one, until one is kept."""
        entries, best, remedied = list(entries), self._best, False
        fastest = entries[0].timed if entries else None
        while entries := [entry for entry in entries if self._beats_best(entry.timed)]:
            attempt = self._screen(entry := entries.pop(0))
            if attempt.outcome == "kept":
                break
            if not self._holds_in_float(body, attempt):
                if fastest and not body.exact.tuning.fine_tuned:
                    self._students.append(_Student(body.exact, fastest, FEWER_STEPS))
                break
            if attempt.precision == "int8" and not remedied:
                self._students.append(_Student(entry.candidate, entry.timed, ROUNDING))
            if self._trials.seconds_left < 0:  # Only the safest is still worth a screen.
                entries = [each for each in entries if each.timed.precision != "int8"]
            elif attempt.precision == "int8" and (entry.remedies or not remedied):
                self._trials.show(f"calibrating {attempt.name} anew")
                remedies = entry.remedies or body.remedies(entry.candidate, self._trials.disturbance(body.exact))
                if remedy := next(remedies, None):
                    entries = _by_speed([*entries, _Entry(remedy, self._trials.timed(remedy), remedies)])
            remedied |= attempt.precision == "int8"
        return self._best is not best

    def _holds_in_float(self, body: Body, rejected: Attempt) -> bool:
        """Other roundings cannot bring back what the body itself has lost."""
        limit = _BEYOND_ROUNDING * self._trials.screen.options.terms.max_drop
        if body.exact is self._trials.timer.baseline:
            return True
        if rejected.worst_drop > limit:
            return False
        return self._screen(_Entry(body.exact, self._trials.timed(body.exact))).outcome == "kept"

    def _screen(self, entry: _Entry) -> Attempt:
        """It becomes the winner if it is the fastest kept."""
        if (known := self._attempts.get(entry.timed.label)) and known.drops:
            return known
        self._attempts.pop(entry.timed.label, None)
        self._attempts[entry.timed.label] = attempt = self._trials.screened(entry.candidate, entry.timed)
        self._remark(attempt.in_words)
        self._missed_by_far = attempt.worst_drop > _FAR * self._trials.screen.options.terms.max_drop
        if attempt.outcome == "kept" and self._beats_best(entry.timed):
            larger = (rung for rung in self.ladder if _size(rung[0]) > _size(entry.candidate))
            self.ladder = [*larger, (entry.candidate, attempt)]
        return attempt

    def _entries(self, body: Body, formats: Sequence[Format]) -> list[_Entry]:
        """Its variants that are faster than `fp32`, the fastest first."""
        entries = []
        for form in formats:
            self._trials.show(f"making {(plan := body.plan(form)).name}")
            try:
                entries.append(_Entry(candidate := body.variant(form), timed := self._trials.timed(candidate)))
                self._attempts.setdefault(timed.label, timed)
            except EdgeproofError as error:
                self.notes.append(f"{plan.name} was left out: {error}")
        return _by_speed([entry for entry in entries if entry.timed.outcome != "slower"])

    def _body(self, exact: Candidate) -> Body:
        return Body(exact, self._trials.source.path_input(exact.plan), self._trials.data.clean, self._stressed)

    def _is_fast_enough(self, attempt: Attempt) -> bool:
        return (attempt.latency_ms or math.inf) <= (self._max_latency or 0)

    def _beats_best(self, timed: Attempt, gain: float = GAIN) -> bool:
        if timed.outcome == "slower" or self._is_fast_enough(self._best):
            return False
        return self._is_fast_enough(timed) or timed.speedup > gain * self._best.speedup


def _size(candidate: Candidate) -> tuple[float, float]:
    return candidate.plan.side or math.inf, candidate.plan.width or math.inf


def _by_speed(entries: Sequence[_Entry]) -> list[_Entry]:
    return sorted(entries, key=lambda entry: -entry.timed.speedup)
