"""The one way to time engines."""

from itertools import count

import numpy as np
import pytest
from sketch import Sketch

from edgeproof.runtime import InputShape, timing
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.timing import time_engines

SHAPE = InputShape(channels=3, height=32, width=32)


def engine_of(layers):
    graph = Sketch(SHAPE, 32)
    x = graph.add("Conv", graph.images, np.ones((32, 3, 3, 3), np.float32))
    for _ in range(layers):
        x = graph.add("Conv", x, np.full((32, 32, 3, 3), 1 / 288, np.float32), pads=(1, 1, 1, 1))
    graph.output = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    return CpuEngine(graph.content, threads=1)


def test_on_the_real_clock_a_graph_with_a_hundredth_of_the_work_is_the_faster():
    light, heavy = time_engines([(engine_of(0), None, 1), (engine_of(10), None, 1)], SHAPE)
    assert light.speedup_over(heavy) > 2 > 0.5 > heavy.speedup_over(light)
    assert light.median_ms < heavy.median_ms


def test_a_machine_that_gets_busy_and_a_cold_first_call_leave_the_ratio_alone(monkeypatch):
    monkeypatch.setattr(timing, "_BRIEF_CALLS", 2)
    monkeypatch.setattr(timing, "_BRIEF_SECONDS", 1000)
    calls, engines = count(), (engine_of(0), engine_of(0))
    for engine, cost in zip(engines, (1, 3), strict=True):
        engine.latency_ms = lambda images, path, cost=cost: cost * (1 + (n := next(calls)) // 4) + 50 * (n % 2 == 0)
    fast, slow = time_engines([(engine, None, 1) for engine in engines], SHAPE)
    assert (fast.speedup_over(slow), fast.median_ms) == (pytest.approx(3), 5)
