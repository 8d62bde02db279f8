"""Running a float graph on calibration images, to see the tensors inside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Generator, Tensor

from ..graph import Builder, Twin, UnsupportedError, exact_arithmetic, to_bytes
from ..runtime.engines import open_session
from ..runtime.images import Batch
from ..runtime.paths import EulerPath, Paths
from ..runtime.schema import Activation

Trace = tuple[int, dict[str, tuple[Tensor, Tensor]]]
"""The number of images in a batch; and for each tensor, its values and how strongly the logits respond to them."""

_BATCH = 32
_BATCH_WITH_PATH = 8
_BATCH_PIXELS = 2 * 224 * 224


@dataclass(frozen=True, eq=False)
class Samples:
    """What a graph is fed to measure it."""

    images: Batch
    paths: Paths | None = None
    """Set if the graph takes a path."""
    activation: Activation = "softmax"
    """How the logits are read. A softmax ignores a shift of all of them, and a sigmoid does not."""

    def batches(self, model: ir.Model) -> Iterator[tuple[Batch, EulerPath | None]]:
        rng, images = np.random.default_rng(0), self.images
        if not isinstance(size := (model.graph.inputs[0].shape or [None])[0], int):
            size = max(1, min(_BATCH_WITH_PATH if self.paths else _BATCH, _BATCH_PIXELS // images[0, 0].size))
        for start in range(0, len(images), size):
            yield (
                np.resize(images[start : start + size], (size, *images.shape[1:])),
                self.paths and self.paths.draw(rng),
            )


def largest_values(model: ir.Model, samples: Samples, names: Sequence[str]) -> dict[str, float]:
    """Return the largest magnitude that each named tensor takes on the samples."""
    found = np.abs(list(_tapped(model, samples, names, "ReduceMin", "ReduceMax", keepdims=0))).max(axis=0)
    return dict(zip(names, found.reshape(-1, 2).max(axis=1).tolist(), strict=True))


def traces(model: ir.Model, samples: Samples, names: Sequence[str]) -> Iterator[Trace]:
    """Yield, for each batch, the values of the named tensors and how strongly the logits respond to them.

    The response is the gradient of a random mix of the logits, whose mean square is that of the logits' own gradients.
    Where the graph has no twin, every value is taken to matter alike.
    """
    try:
        twin, generator = Twin(model, device="cpu"), Generator().manual_seed(0)
        trace = partial(_trace, twin, names=names, generator=generator, activation=samples.activation)
        trace(*next(samples.batches(model)))
    except (UnsupportedError, RuntimeError):
        for (images, _), arrays in zip(samples.batches(model), _tapped(model, samples, names, "Identity"), strict=True):
            tensors = zip(names, map(torch.from_numpy, arrays), strict=True)
            yield len(images), {name: (x, torch.ones_like(x)) for name, x in tensors}
    else:
        yield from (trace(images, path) for images, path in samples.batches(model))


@torch.enable_grad()
@exact_arithmetic()
def _trace(
    twin: Twin,
    images: Batch,
    path: EulerPath | None,
    names: Sequence[str],
    generator: Generator,
    activation: Activation,
) -> Trace:
    logits, tensors = twin.traced(torch.from_numpy(images).requires_grad_(), path, set(names))
    mix = 2 * torch.randint(2, logits.shape, generator=generator, dtype=logits.dtype) - 1
    read = logits if activation == "sigmoid" else logits - logits.mean(dim=1, keepdim=True)
    mixed = (read * mix).sum() / logits.shape[1] ** 0.5
    gradients = torch.autograd.grad(mixed, [tensors[name] for name in names], materialize_grads=True)
    return len(images), {name: (tensors[name].detach(), each) for name, each in zip(names, gradients, strict=True)}


def _tapped(model: ir.Model, samples: Samples, names: Sequence[str], *ops: str, **attributes: Any) -> Iterator[Any]:
    """For each batch, each of these operators on each tensor, by ONNX Runtime."""
    model = model.clone()
    new, values = Builder(model.graph), ir.convenience.create_value_mapping(model.graph)
    # It works back from the last node, so in this order it is done with each tensor early, and need not hold them all.
    taps = [new.add(op, values[name], **attributes) for name in names[::-1] for op in ops[::-1]][::-1]
    model.graph.outputs.extend(taps)
    for tap in taps:
        tap.dtype = ir.DataType.FLOAT
    session = open_session(to_bytes(model), simulated=True)
    for images, path in samples.batches(model):
        yield session.run([tap.name for tap in taps], {"images": images} | ({} if path is None else {"path": path}))
