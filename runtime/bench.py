"""Latency and throughput of a bundle's variants on this machine, or on a device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from .bundle import Bundle
from .device import connected
from .engines import EngineIdentity
from .errors import InputError
from .progress import Progress, Remark, silent, unheard
from .timing import Times, time_engines

__all__ = ["BATCHES", "BenchResult", "bench"]

BATCHES = (1, 8, 32)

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
    on: str | None = None,
    progress: Progress = silent,
    remark: Remark = unheard,
) -> BenchResult:
    """Time the engine, copies to and from a GPU included, for `seconds` at each variant and batch size.

    With `on`, the device behind that command times its own engine.
    """
    if not 0 < seconds <= 3600 or not all(1 <= batch <= _LARGEST_BATCH for batch in batches):
        raise InputError(f"a benchmark takes up to 3,600 seconds for each row, and batches of 1 to {_LARGEST_BATCH}")
    opened = Bundle.open(bundle)
    with connected(on, remark) as machine:
        kind = opened.backend_for(variants, backend, machine)
        names = variants or opened.deployed_by(kind)
        engines = {name: opened.open_engine(name, kind, threads=threads) for name in names}
        rows = list(product(engines, dict.fromkeys(batches)))
        cases = [(engines[name], opened.paths_of(name), batch) for name, batch in rows]
        found = time_engines(cases, opened.manifest.input, seconds=seconds, progress=progress)
        timings = tuple(_timing(*row, times) for row, times in zip(rows, found, strict=True))
        return BenchResult(kind.identity(), timings, () if variants else opened.left_out_by(kind))


def _timing(variant: str, batch: int, times: Times) -> Timing:
    calls = np.concatenate(times.turns)
    mean, tail = float(calls.mean()), float(np.percentile(calls, 99))
    return Timing(variant, batch, len(calls), times.median_ms, tail, 1000 * batch / mean)
