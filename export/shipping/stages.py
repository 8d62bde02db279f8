"""What a search tries, in order: precisions and Euler steps, which need no training, and then trained copies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import get_args

from ...compress import FEWER_STEPS, ROUNDING, SHRINKING, TrainingPlan
from ...graph import UnsupportedError
from ...runtime.errors import REFUSALS
from ...runtime.manifest import Tuning
from ...runtime.schema import Precision
from ..targets import Target
from ..variants import VariantPlan
from .candidates import Candidate, FloatModel, Form, smaller_copies
from .result import Attempt
from .search import Proposer, Search

_STEPS = (1, 2, 3, 5, 10)
_GAIN_WORTH_TRAINING = 1.1
_TIMING_IMAGES = 4
_BEYOND_ROUNDING = 4
"""A drop of this many times the limit is not the rounding's fault."""
_FAR = 2
"""After a trained copy that drops this many times the limit, only the least changed one has much of a chance."""
_FEWEST_IMAGES, _FEWEST_FOR_A_CLASS = 1000, 50
_LEAST_DIFFERING = 0.02
"""The share of images on which even a well trained copy is right where the original is wrong, or the reverse."""


@dataclass(frozen=True, eq=False)
class _Student:
    """A graph that training may bring within the limit."""

    candidate: Candidate
    timed: Attempt
    """That of its fastest variant."""
    training: TrainingPlan


class Stages:
    def __init__(self, search: Search, targets: Sequence[Target]) -> None:
        """Time the original in each target's precisions. Its copies get only the forms in which it gains."""
        self._search, self._bench, self._students = search, (bench := search.bench), list[_Student]()
        self._limit, source = bench.screen.options.terms.max_drop, bench.source
        self._stressed = cache(partial(bench.data.stressed, bench.screen.reference, bench.screen.options.threat))
        self._original = self._float_model(bench.original)
        forms = bench.limits.forms(targets, assumed=bench.simulated)
        self._variants = {self._original: self._make(self._original, forms)}
        self._forms: list[Form] = [(each.plan.precision, each.plan.target) for each in self._variants[self._original]]
        plans = (VariantPlan(steps=steps) for steps in _STEPS if steps < (source.steps or 0))
        self._with_fewer_steps = [self._float_model(Candidate(plan, Tuning(), source.graph(plan))) for plan in plans]

    @property
    def in_order(self) -> list[Proposer]:
        return [self.within_the_latency, self.fewer_steps, self.lower_precisions, self.trained_copies, self.rivals]

    def within_the_latency(self) -> Iterator[Candidate]:
        """Propose the variants that meet `max_latency`, the least changed first."""
        search, by_width = self._search, get_args(Precision)
        for model in (self._original, *reversed(self._with_fewer_steps)) if search.limits.max_latency else ():
            enough = (each for each in self._variants_of(model) if search.is_fast_enough(search.attempt(each)))
            yield from self._until_kept(model, sorted(enough, key=lambda each: by_width.index(each.plan.precision)))

    def fewer_steps(self) -> Iterator[Candidate]:
        """Propose an ODE model with ever more Euler steps, until one is kept."""
        before = self._search.best
        for model in self._with_fewer_steps:
            if self._search.best is before and self._bench.seconds_left > 0:
                yield from self._until_kept(model, self._variants_of(model))

    def lower_precisions(self) -> Iterator[Candidate]:
        """Propose the original's own variants, however short the time, so that there is a result."""
        yield from self._until_kept(self._original, self._variants_of(self._original))

    def trained_copies(self) -> Iterator[Candidate]:
        """Train rejected and shrunk graphs, and propose them. After a kept one try a faster, and else a slower."""
        search, bench, aim, untried = self._search, self._bench, None, False
        try:
            self._students = [*(self._students if bench.data.to_train_on else ()), *self._shrunk()]
            while students := [each for each in self._students if search.would_win(each.timed, _GAIN_WORTH_TRAINING)]:
                self._students.remove(student := self._next_student(students, aim))
                if not (seconds := bench.seconds_for(student.training, last=len(students) == 1)):
                    untried = True
                    continue
                # The original's fastest kept variant answers almost as it does, and leaves more time for learning.
                teacher = search.finalists[0][0] if search.finalists and student.training is SHRINKING else None
                trained, before = bench.trained(student.candidate, student.training, seconds, teacher), search.best
                if student.training is ROUNDING:
                    yield trained
                    continue
                model, aim = self._float_model(trained), student.timed.speedup
                yield from self._until_kept(model, self._make(model, self._hopeful_forms()))
                if search.best is before:
                    self._students = [s for s in self._students if s.training is ROUNDING or s.timed.speedup < aim]
                    last_screened = [attempt for attempt in search.attempts.values() if attempt.drops][-1]
                    aim = 1 if last_screened.worst_drop > _FAR * self._limit else aim
        except UnsupportedError as error:
            search.notes.append(f"nothing was trained: {error}")
        if untried:
            search.notes.append("the time ran out before every faster candidate was trained: --minutes gives it more")

    def rivals(self) -> Iterator[Candidate]:
        """With no device to time them on, propose the winner in the target's other precisions too, for it to choose."""
        if self._bench.simulated and self._search.finalists:
            winner, _ = self._search.finalists[-1]
            others = [form for form in self._forms if form[0] != winner.plan.precision]
            made = self._make(self._float_model(winner.exact or winner), others)
            yield from (each for each in made if self._search.is_allowed(self._search.attempt(each)))

    def _until_kept(self, model: FloatModel, variants: Sequence[Candidate]) -> Iterator[Candidate]:
        """Propose these variants of one float model in turn, with repairs of its first INT8 one, until one is kept."""
        attempt, waiting, repairs, to_repair = self._search.attempt, list(variants), None, None
        while waiting := [each for each in waiting if self._search.would_win(attempt(each))]:
            yield (variant := waiting.pop(0))
            if attempt(variant).outcome == "kept":
                return
            if model is not self._original:  # No other rounding can bring back what the float model itself has lost.
                near = attempt(variant).worst_drop <= _BEYOND_ROUNDING * self._limit
                yield from [model.exact] * near
                if not near or attempt(model.exact).outcome != "kept":
                    if not model.exact.tuning.fine_tuned:
                        self._students.append(_Student(model.exact, attempt(variant), FEWER_STEPS))
                    return
            if variant.plan.precision == "int8" and repairs is None:
                self._students.append(_Student(variant, attempt(variant), ROUNDING))
                repairs, to_repair = model.repairs(variant, self._bench.disturbance), variant
            if self._bench.seconds_left < 0:  # Only the safest are still worth a screen.
                waiting = [each for each in waiting if each.plan.precision != "int8"]
            elif repairs and variant is to_repair:
                self._bench.show(f"calibrating {variant.plan.name} anew")
                if to_repair := next(repairs, None):
                    waiting = self._fastest_first([*waiting, to_repair])

    def _next_student(self, students: Sequence[_Student], aim: float | None) -> _Student:
        """Choose whom to train. `aim` is the speed-up near which to look, and at first one of middling speed."""
        students = sorted(students, key=lambda each: each.timed.speedup)
        if fast_enough := [each for each in students if self._search.is_fast_enough(each.timed)]:
            return fast_enough[0]
        if quick_to_train := [each for each in students if each.training is ROUNDING]:
            return quick_to_train[-1]
        return min(students, key=lambda each: abs(each.timed.speedup - aim)) if aim else students[len(students) // 2]

    def _shrunk(self) -> Iterator[_Student]:
        bench, source, reason = self._bench, self._bench.source, None
        # An ODE's steps share their weights, and its norms mix their channels.
        if source.steps or not self._hopeful_forms():
            return
        if (images := bench.data.to_train_on) < (
            needed := max(_FEWEST_IMAGES, _FEWEST_FOR_A_CLASS * len(source.classes))
        ):
            reason = f"that takes {needed:,} images to train on, and there are {images:,} to spare"
        elif not bench.screen.could_keep(_LEAST_DIFFERING):
            reason = (
                f"{bench.screen.audited:,} test images are too few to show that a retrained copy is within the limit"
            )
        elif not bench.seconds_for(SHRINKING, last=True):
            reason = "too little time was left to train it: --minutes gives it more"
        if reason:
            self._search.notes.append(f"the model was not shrunk, since {reason}")
            return
        bench.show("ranking the channels")
        for copy in smaller_copies(bench.original, source.shape, source.samples(bench.original.plan, bench.data.clean)):
            rough = FloatModel(copy, source, few := bench.data.clean[:_TIMING_IMAGES], few.view)
            yield _Student(copy, bench.timed(rough.variant(self._hopeful_forms()[0])), SHRINKING)

    def _hopeful_forms(self) -> list[Form]:
        """List the forms for a trained copy. A precision that costs the original too much would cost it no less."""
        names = {VariantPlan(*form).name for form in self._forms}
        own = [attempt for attempt in self._search.attempts.values() if attempt.name in names]
        rejected, kept = ({a.precision for a in own if a.outcome == outcome} for outcome in ("rejected", "kept"))
        hopeful = [form for form in self._forms if form[0] not in rejected - kept]
        return [*hopeful, *self._bench.limits.float_forms] or self._forms

    def _variants_of(self, model: FloatModel) -> list[Candidate]:
        if model not in self._variants:
            self._variants[model] = self._make(model, [*self._forms, *self._bench.limits.float_forms])
        return self._variants[model]

    def _make(self, model: FloatModel, forms: Sequence[Form]) -> list[Candidate]:
        """Make and time a model's variants, and list those that are faster than `fp32`, the fastest first."""
        variants = []
        for form in forms:
            self._bench.show(f"making {(plan := model.plan(form)).name}")
            try:
                if self._search.attempt(variant := model.variant(form)).outcome != "slower":
                    variants.append(variant)
            except REFUSALS as error:
                self._search.notes.append(f"{plan.name} was left out: {error}")
        return self._fastest_first(variants)

    def _fastest_first(self, variants: Sequence[Candidate]) -> list[Candidate]:
        return sorted(variants, key=lambda each: -self._search.attempt(each).speedup)

    def _float_model(self, exact: Candidate) -> FloatModel:
        return FloatModel(exact, self._bench.source, self._bench.data.clean, self._stressed)
