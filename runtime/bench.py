"""Latency and throughput of a bundle's variants on this machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from .bundle import Bundle
from .engines import EngineIdentity
from .errors import InputError
from .probes import probe_images
from .progress import Progress, silent

__all__ = ["BATCHES", "BenchResult", "bench"]

BATCHES = (1, 8, 32)

_ROUNDS = 10
_WARM_UP = 3
_LARGEST_BATCH = 1024


@dataclass(frozen=True)
class Timing:
    variant: str
    batch: int
    calls: int
    p50_ms: float
    p99_ms: float
    images_per_second: float


@dataclass(frozen=True)
class BenchResult:
    engine: EngineIdentity
    timings: tuple[Timing, ...]
    notes: tuple[str, ...] = ()


def bench(
    bundle: str | os.PathLike[str],
    *,
    variants: Sequence[str] = (),
    batches: Sequence[int] = BATCHES,
    seconds: float = 1,
    backend: str | None = None,
    threads: int | None = None,
    progress: Progress = silent,
) -> BenchResult:
    """Times the engine, copies to and from a GPU included, for `seconds` at each variant and batch size.

    They take turns, so that a machine that warms up or gets busy slows them all alike.
    """
    if not 0 < seconds <= 3600 or not all(1 <= batch <= _LARGEST_BATCH for batch in batches):
        raise InputError(f"a benchmark takes up to 3,600 seconds for each row, and batches of 1 to {_LARGEST_BATCH}")
    kind = (opened := Bundle.open(bundle)).backend_for(variants, backend)
    engines = {name: opened.open_engine(name, kind, threads=threads) for name in variants or opened.deployed_by(kind)}
    shape, rng = opened.manifest.input, np.random.default_rng(0)
    times: dict[tuple[str, int], list[float]] = {case: [] for case in product(engines, batches)}
    for turn in range(_ROUNDS):
        progress("timing", turn, _ROUNDS)
        for (name, batch), found in times.items():
            images, paths, spent = np.resize(probe_images(shape), (batch, *shape.chw)), opened.paths_of(name), 0.0
            for _ in range(0 if turn else _WARM_UP):
                engines[name].run(images, paths.draw(rng) if paths else None)
            while spent < 1000 * seconds / _ROUNDS:
                found.append(engines[name].latency_ms(images, paths.draw(rng) if paths else None))
                spent += found[-1]
    timings = tuple(_timing(name, batch, found) for (name, batch), found in times.items())
    return BenchResult(kind.identity(), timings, () if variants else opened.left_out_by(kind))


def _timing(variant: str, batch: int, times: list[float]) -> Timing:
    median, tail = np.percentile(times, [50, 99]).tolist()
    return Timing(variant, batch, len(times), median, tail, 1000 * batch * len(times) / sum(times))
