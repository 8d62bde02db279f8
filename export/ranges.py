"""The range of each tensor on calibration images. Each Euler step has tensors, and so ranges, of its own."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ..runtime.engines.cpu import open_session
from ..runtime.images import Batch
from ..runtime.manifest import Clipping, draw_path
from .graph import Graph
from .serialize import to_onnx

Ranges = dict[str, tuple[float, float]]
"""The lowest and highest value to represent, widened to include zero."""

_BATCH = 16
_BATCH_PIXELS = 2 * 224 * 224
_BINS = 2048
_VALUES_AT_ONCE = 50_000
_TAIL = 1e-4


class Calibration:
    """Measures each tensor of one graph at most once."""

    def __init__(self, graph: Graph, images: Batch) -> None:
        self._graph, self._images = graph, images
        self._extremes: Ranges = {}
        self._counts: dict[str, NDArray[np.int64]] = {}

    def ranges(self, names: Iterable[str], clipping: Clipping = "minmax") -> Ranges:
        names = list(dict.fromkeys(names))
        if missing := [name for name in names if name not in self._extremes]:
            self._find_extremes(missing)
        if clipping == "minmax":
            return {name: self._extremes[name] for name in names}
        if missing := [name for name in names if name not in self._counts]:
            self._count(missing)
        clip = _by_percentile if clipping == "percentile" else _by_squared_error
        return {name: clip(self._counts[name], *self._extremes[name]) for name in names}

    def _find_extremes(self, names: Sequence[str]) -> None:
        taps = [self._tap(op, name, keepdims=0) for name in names for op in ("ReduceMin", "ReduceMax")]
        found = list(self._run(taps))
        low, high = np.min(found, axis=0, initial=0)[0::2], np.max(found, axis=0, initial=0)[1::2]
        self._extremes |= {name: (float(a), float(b)) for name, a, b in zip(names, low, high, strict=True)}

    def _count(self, names: Sequence[str]) -> None:
        self._counts |= {name: np.zeros(_BINS, np.int64) for name in names}
        rng = np.random.default_rng(0)
        for tensors in self._run([self._tap("Identity", name) for name in names]):
            picks = rng.random(_VALUES_AT_ONCE)
            for name, tensor in zip(names, tensors, strict=True):
                values = tensor.ravel()
                values = values[(picks * len(values)).astype(np.intp)] if len(values) > len(picks) else values
                self._counts[name] += np.histogram(values, _BINS, self._extremes[name])[0]

    def _tap(self, op: str, name: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(op, ["logits" if name == self._graph.output else name], [f"{name}/{op}"], **attributes)

    def _run(self, taps: Sequence[onnx.NodeProto]) -> Iterator[list[NDArray[np.float32]]]:
        graph, images, outputs = self._graph, self._images, [tap.output[0] for tap in taps]
        model, rng = to_onnx(graph, branches=False), np.random.default_rng(0)
        model.graph.node.extend(taps)
        model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs)
        session = open_session(model.SerializeToString())
        size = graph.batch or max(1, min(_BATCH, _BATCH_PIXELS // (graph.input.height * graph.input.width)))
        for start in range(0, len(images), size):
            feeds: dict[str, Any] = {"images": np.resize(images[start : start + size], (size, *graph.input.chw))}
            if graph.paths:
                feeds["path"] = draw_path(graph.paths.probabilities, graph.paths.steps, rng)
            yield session.run(outputs, feeds)


def _by_percentile(counts: NDArray[np.int64], low: float, high: float) -> tuple[float, float]:
    edges, below = np.linspace(low, high, _BINS + 1), np.cumsum(counts) / max(1, counts.sum())
    first, last = np.searchsorted(below, [_TAIL, 1 - _TAIL]).clip(max=_BINS - 1)
    return min(0.0, float(edges[first])), max(0.0, float(edges[last + 1]))


def _by_squared_error(counts: NDArray[np.int64], low: float, high: float) -> tuple[float, float]:
    """Clipping harms a few values a lot, and rounding harms them all a little. Zero is exact."""
    centres = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS
    shares = np.linspace(1, 0.1, 46)[:, None]
    rounded = counts[np.abs(centres) > (high - low) / _BINS].sum()
    below, above = (np.maximum(beyond, 0) ** 2 @ counts for beyond in (shares * low - centres, centres - shares * high))
    errors = below[:, None] + above + rounded * ((shares.T * high - shares * low) / 255) ** 2 / 12
    first, last = np.unravel_index(errors.argmin(), errors.shape)
    return float(shares[first, 0] * low), float(shares[last, 0] * high)
