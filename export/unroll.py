"""APODE's Euler loop as straight-line nodes.

Two things that the training module computes at every step are folded into constants:

- The time channel. conv([t, z]) = conv(z) + t * conv(ones). With zero padding the second term fades at the
  border, so it is a map, stored once and scaled by each step's t when the engine loads the graph.
- The step size. h * relu(a * x + b) = relu(h * a * x + h * b) for h > 0, so it joins the last norm.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch.nn import functional

from ..train.models.apode import Apode, Dynamics, TimeLayer
from .graph import Graph, Operand
from .lower import array, conv_attributes, group_norm, lower, mean

Pick = Callable[[Sequence[np.ndarray]], Operand]
"""From one constant for each dynamic function, the one that the current step uses."""


@torch.no_grad()
def unroll(model: Apode, graph: Graph, mask: Sequence[int] | None) -> str:
    """Append the model. One that draws paths follows `mask`, or, with None, the graph's `path` input."""
    size = model.stem(torch.zeros(1, *graph.input.chw)).shape[2:]
    functions = cast(list[Dynamics], list(model.functions))
    steps = model.config.steps
    first = _FoldedLayer([function.first for function in functions], size, gain=1)
    second = _FoldedLayer([function.second for function in functions], size, gain=1 / steps)

    def pick(mask: Sequence[int] | None, step: int, options: Sequence[np.ndarray]) -> Operand:
        if mask is not None:
            return options[mask[step]]
        # Choosing weights, not results, keeps it at one function for each step.
        return graph.add("Gather", np.stack(options), graph.add("Gather", "path", np.int64(step)))

    def solved(mask: Sequence[int] | None) -> str:
        z = lower(model.stem, graph, lower(model.normalize, graph, "images"))
        for step in range(steps):
            t, chosen = step / steps, partial(pick, mask, step)
            z = graph.add("Add", z, second.append(graph, first.append(graph, z, t, chosen), t, chosen))
        return z

    masks = [mask] if model.config.draws_paths else [[index] * steps for index in range(len(functions))]
    return lower(model.head, graph, mean(graph, list(map(solved, masks))))


class _FoldedLayer:
    """The layer that stands at the same place in each dynamic function."""

    def __init__(self, layers: Sequence[TimeLayer], size: torch.Size, *, gain: float) -> None:
        self.like = layers[0]
        convs, norms = [layer.conv for layer in layers], [layer.norm for layer in layers]
        ones = torch.ones(1, 1, *size)
        self.weights = [array(conv.weight[:, int(self.like.timed) :]) for conv in convs]
        self.scales = [array(gain * norm.weight.view(-1, 1, 1)) for norm in norms]
        self.shifts = [array(gain * norm.bias.view(-1, 1, 1)) for norm in norms]
        if self.like.timed:
            self.biases = [array(cast(torch.Tensor, conv.bias).view(-1, 1, 1)) for conv in convs]
            self.time_maps = [array(functional.conv2d(ones, c.weight[:, :1], padding=c.padding)) for c in convs]

    def append(self, graph: Graph, z: str, t: float, pick: Pick) -> str:
        y = graph.add("Conv", z, pick(self.weights), **conv_attributes(self.like.conv))
        if self.like.timed:
            offset = graph.add("Add", graph.add("Mul", pick(self.time_maps), np.float32(t)), pick(self.biases))
            y = graph.add("Add", y, offset)
        return graph.add("Relu", group_norm(graph, self.like.norm, y, pick(self.scales), pick(self.shifts)))
