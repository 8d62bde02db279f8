"""A first look at each exported variant: how many answers it changes, and how fast it is on this machine."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..datasets import Dataset
from ..runtime.engines import BACKENDS, Backend, CpuEngine, Engine
from ..runtime.images import Pixels, to_batch
from ..runtime.manifest import FP32
from ..runtime.paths import EulerPath
from ..runtime.probes import probe_images
from ..runtime.progress import Progress
from .calibrate import calibration_count
from .sources import Source
from .variants import VariantPlan
from .writer import Checked, own_or_simulated

_MUCH_CHANGED = 0.05
_HELD_OUT = 200
_CALLS = 7


@dataclass(frozen=True)
class ExportedVariant:
    name: str
    bytes: int
    error: float | None
    """The largest difference from the original's answers. Only FP32 graphs are held to it."""
    changed: int | None = None
    """The held-out images that it answers otherwise than `fp32`. It is simulated if its backend does not run here."""
    backend: str | None = None
    latency_ms: float | None = None
    """For one image, on `backend`. None if that does not run here."""
    fault: str | None = None
    """Why its backend, which runs here, does not take it."""


def held_out_images(dataset: Dataset, source: Source) -> Pixels | None:
    """Some of the test split, which the model has not seen."""
    if dataset.test is None:
        return None
    pixels = dataset.test[dataset.test.order(0)[: min(_HELD_OUT, calibration_count(source.shape))]].pixels(source.shape)
    return pixels if len(pixels := pixels[~source.fingerprints.contains(pixels)]) else None


def try_out(
    source: Source, plans: Sequence[VariantPlan], graphs: Sequence[Checked], held_out: Pixels | None, progress: Progress
) -> tuple[ExportedVariant, ...]:
    """`plans` starts with the reference, which is not tried, and `fp32`."""
    found, expected = [ExportedVariant(graphs[0].name, len(graphs[0].content), graphs[0].error)], None
    for done, (plan, graph) in enumerate(zip(plans[1:], graphs[1:], strict=True)):
        progress("trying", done, len(plans) - 1, plan.name)
        backend, paths = _backend(plan), source.path_input(plan)
        engine, fault = own_or_simulated(plan.name, graph.content, backend)
        path, changed, backend = paths.first if paths else None, None, None if fault else backend
        if held_out is not None:
            parts = np.array_split(held_out, -(-len(held_out) // engine.max_batch))
            answers = np.concatenate([engine.run(to_batch(part), path).argmax(axis=1) for part in parts])
            expected = answers if expected is None else expected
            changed = int((answers != expected).sum())
        latency = _latency(engine, source, path) if backend else None
        found.append(
            ExportedVariant(
                graph.name, len(graph.content), graph.error, changed, backend and backend.name, latency, fault
            )
        )
        del engine  # Before the next is opened.
    return tuple(found)


def warnings(variants: Sequence[ExportedVariant], held_out: int) -> Iterator[str]:
    fp32 = next(variant for variant in variants if variant.name == FP32)
    for variant in variants:
        if variant.fault:
            yield variant.fault
        if variant.changed and variant.changed > max(1, _MUCH_CHANGED * held_out):
            yield f"{variant.name} is much changed: {variant.changed / held_out:.0%} of its answers are not {FP32}'s"
        if variant.latency_ms and fp32.latency_ms and variant.latency_ms > fp32.latency_ms:
            yield f"{variant.name} is slower here than {FP32} for one image"


def _backend(plan: VariantPlan) -> type[Backend] | None:
    backend = BACKENDS[plan.target.name] if plan.target else CpuEngine
    return backend if backend.deploys(backend.name, plan.precision) and not backend.obstacle() else None


def _latency(engine: Engine, source: Source, path: EulerPath | None) -> float:
    image = probe_images(source.shape)[:1]
    return statistics.median(engine.latency_ms(image, path) for _ in range(_CALLS))
