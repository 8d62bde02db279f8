"""A first look at each exported variant: how many answers it changes, and how fast it is on this machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..datasets import Dataset
from ..runtime.engines import BACKENDS, CpuEngine
from ..runtime.images import Pixels, to_batch
from ..runtime.manifest import FP32
from ..runtime.progress import Progress
from ..runtime.timing import time_engines
from .calibrate import calibration_count
from .sources import Source
from .writer import CheckedGraph, own_or_simulated

_MUCH_CHANGED = 0.05
_HELD_OUT = 200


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
    """Take some of the test split, which the model has not seen."""
    if dataset.test is None:
        return None
    pixels = dataset.test[dataset.test.order(0)[: min(_HELD_OUT, calibration_count(source.shape))]].pixels(source.shape)
    return pixels if len(pixels := pixels[~source.fingerprints.contains(pixels)]) else None


def preview(graphs: Sequence[CheckedGraph], held_out: Pixels | None, progress: Progress) -> tuple[ExportedVariant, ...]:
    """Compare each variant's answers with `fp32`'s, and time it. `graphs` starts with the reference and `fp32`."""
    found, expected = [ExportedVariant(graphs[0].file.name, len(graphs[0].file.content), graphs[0].error)], None
    for done, graph in enumerate(graphs[1:]):
        file, backend = graph.file, BACKENDS[graph.file.target or CpuEngine.name]
        progress("trying", done, len(graphs) - 1, file.name)
        runs = backend.deploys(file.target, file.precision) and not backend.obstacle()
        engine, fault = own_or_simulated(file, backend if runs else CpuEngine)
        row = ExportedVariant(file.name, len(file.content), graph.error, fault=fault)
        if held_out is not None:
            parts = np.array_split(held_out, -(-len(held_out) // engine.max_batch))
            answers = np.concatenate(
                [engine.run(to_batch(x), file.paths and file.paths.first).argmax(1) for x in parts]
            )
            expected = answers if expected is None else expected
            row = replace(row, changed=int((answers != expected).sum()))
        if runs and not fault:
            (times,) = time_engines([(engine, file.paths, 1)], file.shape)
            row = replace(row, backend=backend.name, latency_ms=times.median_ms)
        found.append(row)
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
