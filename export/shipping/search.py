"""From the fastest graph towards the slowest, until one gets through the screen; then what fine-tuning can add."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from ...datasets import Split
from ...runtime.errors import EdgeproofError
from ...runtime.manifest import Precision, Target, Tuning
from ...runtime.progress import Progress
from ..sources import CheckpointSource, Source
from ..variants import Plan, make_variant
from .finetune import fine_tune
from .material import Material
from .result import Attempt, SearchResult
from .rounding import int8_options
from .screen import Screen
from .workbench import GAIN, Option, Workbench

_STEPS = (1, 2, 3, 5, 10)
_PRECISIONS: dict[Target, tuple[Precision, ...]] = {"cpu": ("int8", "fp32"), "tensorrt": ("int8", "fp16", "fp32")}
_GAIN_WORTH_TUNING = 1.1

_Timed = list[tuple[Plan, Attempt]]


class Search:
    def __init__(self, material: Material, bench: Workbench, screen: Screen, progress: Progress) -> None:
        self._material, self._bench, self._screen, self._progress = material, bench, screen, progress
        self._attempts: list[Attempt] = []
        self._float_verdicts: dict[tuple[Source, int | None], bool] = {}
        self.notes: list[str] = []
        self.winner = bench.baseline
        self._best = self._attempt(self.winner)

    def result(self) -> SearchResult:
        screen = self._screen
        return SearchResult(
            images=screen.images, reference=screen.reference, attempts=tuple(self._attempts), winner=self._best
        )

    def run(self, target: Target) -> None:
        source, rejected = self.winner.source, {}
        for plan, timed in self._timed(source, target):
            if timed.outcome == "slower" or not self._beats_best(timed):
                if all(attempt.name != plan.name for attempt in self._attempts):
                    self._attempts.append(timed)
            elif not self._try(source, plan) or self.winner.tuning.float_blocks:
                rejected.setdefault(plan.steps, []).append((plan, timed))
        if isinstance(source, CheckpointSource) and len(self._material.spare):
            self._fine_tune(source, list(rejected.values()), self._material.spare)

    def _timed(self, source: Source, target: Target) -> _Timed:
        """Each step count at each precision, as `export` would write it, the fastest first."""
        grids, timed = [None, *(steps for steps in _STEPS if steps < (source.steps or 0))], []
        plans = [Plan(p, None if p == "fp32" else target, steps) for steps, p in product(grids, _PRECISIONS[target])]
        plans.remove(Plan())
        for done, plan in enumerate(plans):
            self._progress("timing", done, len(plans), plan.name)
            try:
                graph = make_variant(source.graph(plan), plan, self._material.clean)
                timed.append((plan, self._describe(Option(source, plan, Tuning(), graph))))
            except EdgeproofError as error:
                self.notes.append(f"{plan.name} was left out: {error}")
        return sorted(timed, key=lambda pair: -pair[1].speedup)

    def _fine_tune(self, source: CheckpointSource, grids: Sequence[_Timed], data: Split) -> None:
        """By bisection, since the more steps a grid has, the less there is to repair. Each has its rejected plans."""
        while grids := [plans for plans in grids if self._beats_best(plans[0][1], _GAIN_WORTH_TUNING)]:
            middle = (len(grids) - 1) // 2
            plans = [plan for plan, _ in grids[middle]]
            tuned = fine_tune(source, plans[0], data, self._material.threat, self._progress)
            grids = grids[:middle] if any(self._try(tuned, plan) for plan in plans) else grids[middle + 1 :]

    def _try(self, source: Source, plan: Plan) -> bool:
        if plan.precision == "fp32":
            return self._float_holds(source, plan.steps)
        for option in self._options(source, plan):
            attempt = self._attempt(option, only_if_faster=True)
            # Other roundings cannot bring back what the coarser grid has lost.
            if attempt.outcome != "rejected" or not self._float_holds(source, plan.steps):
                return attempt.outcome == "kept"
        return False

    def _options(self, source: Source, plan: Plan) -> Iterator[Option]:
        exact, material = self._in_float(source, plan), self._material
        if plan.precision == "int8":
            self._progress("searching", 0, 1, f"calibrating {plan.name}")
            yield from int8_options(exact, material.clean, material.stressed, self._bench, self._screen)
        else:
            yield replace(exact, graph=make_variant(exact.graph, plan, material.stressed))

    def _float_holds(self, source: Source, steps: int | None) -> bool:
        if (source, steps) not in self._float_verdicts:
            if steps is None:  # `fp32` always has the original weights, so tuned ones have no such variant.
                return self._attempts[0].outcome == "kept"
            self._attempt(self._in_float(source, Plan(steps=steps)))
        return self._float_verdicts[source, steps]

    def _in_float(self, source: Source, plan: Plan) -> Option:
        return Option(source, plan, Tuning(fine_tuned=source is not self._bench.baseline.source), source.graph(plan))

    def _attempt(self, option: Option, *, only_if_faster: bool = False) -> Attempt:
        """Time it and screen it. It becomes the winner if it is the fastest kept."""
        attempt = self._describe(option)
        faster = attempt.outcome != "slower" and bool(self._attempts) and self._beats_best(attempt)
        if faster or not only_if_faster:
            self._progress("searching", 0, 1, f"screening {attempt.name} {attempt.changes}")
            found = self._screen(self._bench.subject(option, twin=bool(self._material.threat.eps)))
            outcome = "kept" if found.kept else "rejected"
            attempt = attempt.model_copy(
                update={
                    "outcome": outcome,
                    "images": found.images,
                    "accuracies": found.accuracies,
                    "drops": found.drops,
                }
            )
        if option.plan.precision == "fp32":
            self._float_verdicts[option.source, option.plan.steps] = attempt.outcome == "kept"
        if faster and attempt.outcome == "kept":
            self.winner, self._best = option, attempt
        self._attempts.append(attempt)
        return attempt

    def _describe(self, option: Option) -> Attempt:
        subject = self._bench.subject(option, twin=False)
        speed = self._bench.speed(option, subject)
        return Attempt(
            name=option.plan.name,
            precision=option.plan.precision,
            tuning=option.tuning,
            bytes=subject.size,
            latency_ms=speed.latency_ms,
            speedup=speed.speedup,
            outcome="slower" if speed.slower else "not needed",
        )

    def _beats_best(self, attempt: Attempt, gain: float = GAIN) -> bool:
        return attempt.speedup > gain * self._best.speedup
