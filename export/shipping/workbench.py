"""Building the graphs of a search on the target's engine, and finding how fast each is."""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from ...audit import Twin
from ...audit.subject import Subject
from ...runtime.bundle import sha256
from ...runtime.engines import Backend
from ...runtime.images import Batch
from ...runtime.manifest import Tuning
from ..graph import Graph
from ..layers import layer_blocks
from ..serialize import to_onnx
from ..sources import Source
from ..variants import Plan

GAIN = 1.05
"""A smaller one may be the timing's noise."""

_FULL_BATCH = 32
_ROUNDS = 9
_ROUND_MS = 10
_COSTS = {"fp32": 1, "fp16": 0.5, "int8": 0.25}


@dataclass(frozen=True, eq=False)
class Option:
    source: Source
    plan: Plan
    tuning: Tuning
    graph: Graph


@dataclass(frozen=True)
class Speed:
    latency_ms: float | None
    speedup: float
    slower: bool
    """Whether it is no faster than `fp32` for one image, by which the runtime chooses what to serve."""


class Workbench:
    def __init__(self, source: Source, backend: type[Backend], images: Batch, *, simulated: bool) -> None:
        self._source, self._backend, self._images, self._simulated = source, backend, images, simulated
        self.baseline = Option(source, Plan(), Tuning(), source.graph(Plan()))

    def subject(self, option: Option, *, twin: bool = True) -> Subject:
        """Loaded afresh each time: a search holds many graphs, and a large model's engines would not all fit."""
        content, plan = to_onnx(option.graph).SerializeToString(), option.plan
        made = Twin(content, plan.name, batch=option.graph.batch) if twin else None
        return Subject(
            plan.name, plan.precision, self._backend(content), made, option.graph.paths, sha256(content), len(content)
        )

    def speed(self, option: Option, subject: Subject) -> Speed:
        if self._simulated:
            speedup = self._arithmetic(self.baseline) / self._arithmetic(option)
            return Speed(None, speedup, speedup < 1)
        full = min(_FULL_BATCH, subject.engine.max_batch)
        if option is self.baseline:
            return Speed(self._baseline_ms, 1, False)
        alone, batched = (self._ratio(subject, size) for size in (1, full))
        return Speed(self._baseline_ms / alone, math.sqrt(alone * batched), alone < GAIN)

    @cached_property
    def _timed_baseline(self) -> Subject:
        return self.subject(self.baseline, twin=False)

    @cached_property
    def _baseline_ms(self) -> float:
        return statistics.median(self._milliseconds(self._timed_baseline, 1) for _ in range(_ROUNDS))

    def _ratio(self, subject: Subject, size: int) -> float:
        """In turns, so that a busy machine slows both alike."""
        pairs = ([self._milliseconds(s, size) for s in (self._timed_baseline, subject)] for _ in range(_ROUNDS))
        return statistics.median(theirs / ours for theirs, ours in pairs)

    def _milliseconds(self, subject: Subject, size: int) -> float:
        images, times = np.resize(self._images[:size], (size, *self._images.shape[1:])), []
        while sum(times) < _ROUND_MS:
            times.append(subject.engine.latency_ms(images, subject.draw_paths(1)[0]))
        return statistics.median(times)

    def _arithmetic(self, option: Option) -> float:
        """Its multiplications, weighted by the width of their numbers."""
        exact = self._source.graph(option.plan)
        multiplications = 1  # They differ only between Euler grids, and a third-party graph may have no twin.
        if self._source.steps:
            twin, path = Twin(to_onnx(exact), batch=exact.batch), exact.paths and exact.paths.first
            with FlopCounterMode(display=False) as counter, torch.no_grad():
                twin(torch.from_numpy(self._images[:1]).to(twin.device), path)
            multiplications = counter.get_total_flops()
        in_float = len(option.tuning.float_blocks) / len(layer_blocks(exact))
        return multiplications * (in_float + (1 - in_float) * _COSTS[option.plan.precision])
