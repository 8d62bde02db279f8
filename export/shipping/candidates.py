"""The float graphs that a search starts from, and the variants of each."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product

import onnx_ir as ir

from ...compress import SIDE_STEP, Pruner, Samples, at_resolution
from ...runtime.images import Batch
from ...runtime.manifest import Tuning
from ...runtime.schema import InputShape, Precision
from ..sources import Source
from ..targets import Target
from ..variants import Rounder, VariantPlan

Form = tuple[Precision, Target | None]
FLOAT: Form = ("fp32", None)
Disturbance = Callable[["Candidate"], float]

_FLOAT_BLOCKS = (1, 2, 4, 8)
_WORTH_A_SCREEN = 0.8
"""The share of the disturbance that may be left, of the last form that was offered."""
_WORK = (0.7, 0.52, 0.4, 0.3, 0.2)
"""The shares of the multiplications that the shrunk copies keep."""
_LEAST_SCALE, _LEAST_SIDE = 0.55, 96
_WORTH_PRUNING = 0.85


@dataclass(frozen=True, eq=False)
class Candidate:
    plan: VariantPlan
    tuning: Tuning
    graph: ir.Model
    exact: "Candidate | None" = None
    """The FP32 candidate that it was made from, unless it is that."""

    @property
    def size(self) -> tuple[float, float]:
        return self.plan.side or math.inf, self.plan.width or math.inf


@dataclass(frozen=True, eq=False)
class FloatModel:
    """The original in FP32, or a copy with fewer steps, fewer channels or a lower resolution."""

    exact: Candidate
    source: Source
    clean: Batch
    stressed: Callable[[], Batch]

    def plan(self, form: Form) -> VariantPlan:
        return replace(self.exact.plan, precision=form[0], target=form[1])

    def variant(self, form: Form, **changes: object) -> Candidate:
        tuning = self.exact.tuning.model_copy(update={"stressed": form[0] == "fp16"} | changes)
        graph = (self._stressed if tuning.stressed else self._clean).make(plan := self.plan(form), tuning)
        return Candidate(plan, tuning, graph, self.exact)

    def repairs(self, rejected: Candidate, measure: Callable[[Candidate], Disturbance]) -> Iterator[Candidate]:
        """Offer a rejected INT8 variant a better calibration, and then ever more of its layers in float."""
        disturbance = measure(self.exact)
        target, last = rejected.plan.target, disturbance(rejected)
        assert target is not None
        others = list(product((False, True), ("mse", "minmax")))[1:]
        calibrated = (self.variant(("int8", target), stressed=stressed, clipping=way) for stressed, way in others)
        least, best = min(((disturbance(each), each) for each in calibrated), key=lambda pair: pair[0])
        if least < _WORTH_A_SCREEN * last:
            last = least
            yield best
        settings = (best if least <= last else rejected).tuning.model_dump(include={"stressed", "clipping"})
        for blocks in _prefixes(self._clean.quantizer.most_harmful(target.scheme)):
            candidate = self.variant(("int8", target), float_blocks=blocks, **settings)
            if (left := disturbance(candidate)) < _WORTH_A_SCREEN * last:
                last = left
                yield candidate

    @cached_property
    def _clean(self) -> Rounder:
        return Rounder(self.exact.graph, self.source.samples(self.exact.plan, self.clean), self._stressed_samples)

    @cached_property
    def _stressed(self) -> Rounder:
        return Rounder(self.exact.graph, self._stressed_samples())

    def _stressed_samples(self) -> Samples:
        """A range that FP16 cannot hold is a fault and not a little noise, so FP16 always sees the harder images."""
        return self.source.samples(self.exact.plan, self.stressed())


def _prefixes(ranked: Sequence[int]) -> list[tuple[int, ...]]:
    return [tuple(sorted(ranked[:count])) for count in _FLOAT_BLOCKS if count < len(ranked)]


def smaller_copies(exact: Candidate, shape: InputShape, samples: Samples) -> Iterator[Candidate]:
    """Make ever smaller copies, not yet trained: by resolution first, and then by the channels that `samples` rank."""
    full = min(shape.height, shape.width)
    least = max(_LEAST_SIDE, _LEAST_SCALE * full)
    resized = cache(partial(at_resolution, exact.graph))

    @cache
    def pruner(side: int | None) -> Pruner:
        return Pruner((side and resized(side)) or exact.graph, samples)

    seen = {exact.plan}
    for work in _WORK:
        side = SIDE_STEP * math.ceil(max(least, full * math.sqrt(work) - SIDE_STEP / 2) / SIDE_STEP)
        side = side if side < full and resized(side) else None
        left = work / ((side or full) / full) ** 2
        left = max(left, pruner(side).least_work) if left <= _WORTH_PRUNING else 1
        plan = replace(exact.plan, side=side, width=round(100 * left) if left <= _WORTH_PRUNING else None)
        if plan not in seen:
            seen.add(plan)
            graph = pruner(side).prune(left) if plan.width else (side and resized(side)) or exact.graph
            yield replace(exact, plan=plan, graph=graph)
