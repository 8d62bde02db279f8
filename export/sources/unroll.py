"""APODE's Euler loop as straight-line nodes.

Two things that the training module computes at every step are folded into constants:

- The time channel. conv([t, z]) = conv(z) + t * conv(ones). With zero padding the second term fades at the
  border, so it is a map, stored once and scaled by each step's t when the engine loads the graph.
- The step size. h * relu(a * x + b) = relu(h * a * x + h * b) for h > 0, so it joins the last norm.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Literal, cast

import numpy as np
import torch
from onnx_ir import Value
from torch import nn
from torch.nn import functional

from ...graph import NewClassifier, Operand
from ...train.models import Apode, Dynamics, TimeLayer
from .lower import array, conv_attributes, lower, mean

Route = Sequence[Sequence[int]] | Literal["gather", "branch"]
"""The masks to follow, or how the graph follows its `path` input.

TensorRT does best when each step gathers its weights. ONNX Runtime's fast CPU kernels need constant weights, and so
a branch for each function.
"""

Pick = Callable[[Sequence[np.ndarray]], Operand]
"""From one constant for each dynamic function, the one that the current step uses."""


@torch.no_grad()
def unroll(model: Apode, graph: NewClassifier, steps: int, route: Route) -> Value:
    """Append the model to `graph`, on a grid of `steps`. A model that draws no paths ignores `route`."""
    z0, size = _stem(model, graph)
    functions = cast(list[Dynamics], list(model.functions))
    first = _FoldedLayer([function.first for function in functions], size, gain=1)
    second = _FoldedLayer([function.second for function in functions], size, gain=1 / steps)

    def euler(z: Value, step: int, pick: Pick) -> Value:
        t = step / steps
        return graph.add("Add", z, second.append(graph, first.append(graph, z, t, pick), t, pick))

    def by_input(z: Value, step: int) -> Value:
        choice = graph.add("Gather", graph.path, np.int64(step))
        if route == "gather":
            return euler(z, step, lambda options: graph.add("Gather", np.stack(options), choice))
        result, *others = (euler(z, step, itemgetter(index)) for index in range(len(functions)))
        for index, other in enumerate(others, 1):
            result = graph.add("Where", graph.add("Equal", choice, np.int64(index)), other, result)
        return result

    def along(mask: Sequence[int]) -> Value:
        """Append the mask's steps. A finished graph has no node twice, so masks that start alike share that start."""
        return reduce(lambda z, step: euler(z, step, itemgetter(mask[step])), range(steps), z0)

    if not model.config.draws_paths:
        return lower(model.head, graph, mean(graph, [along([index] * steps) for index in range(len(functions))]))
    ends = [reduce(by_input, range(steps), z0)] if isinstance(route, str) else list(map(along, route))
    logits = [lower(model.head, graph, z) for z in ends]
    return logits[0] if len(logits) == 1 else _log_of_mean_probability(graph, logits)


def _stem(model: Apode, graph: NewClassifier) -> tuple[Value, tuple[int, ...]]:
    z, example = lower(model.normalize, graph, graph.images), torch.zeros(1, *graph.shape.chw)
    for conv, norm, _ in cast(list[tuple[nn.Conv2d, nn.GroupNorm, nn.ReLU]], list(model.stem)):
        example = conv(example)
        scale, shift = map(array, norm.parameters())
        z = graph.add("Relu", _group_norm(graph, norm, lower(conv, graph, z), example.shape[2:], scale, shift))
    return z, example.shape[2:]


def _group_norm(
    graph: NewClassifier,
    norm: nn.GroupNorm,
    x: Value,
    size: Sequence[int],
    scale: Operand,
    shift: Operand,
    offset: Operand | None = None,
) -> Value:
    """The norm of `x + offset`, as InstanceNormalization over reshaped groups, which every TensorRT reads and fuses.

    The Reshape comes first so that ONNX Runtime transposes an INT8 convolution's output while it is still bytes.
    """
    groups, channels = norm.num_groups, norm.num_channels
    grouped = graph.add("Reshape", x, np.array([0, groups, channels // groups * int(np.prod(size))]))
    if offset is not None:
        grouped = graph.add("Add", grouped, offset)
    ones, zeros = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    normal = graph.add("InstanceNormalization", grouped, ones[:groups], zeros[:groups], epsilon=norm.eps)
    normal = graph.add("Reshape", normal, np.array([0, channels, *size]))
    if isinstance(scale, Value):
        scale, shift = (graph.add("Reshape", value, np.array([-1, 1, 1])) for value in (scale, shift))
        return graph.add("Add", graph.add("Mul", normal, scale), shift)
    # One pass over memory, where Mul and Add take two.
    return graph.add("BatchNormalization", normal, scale, shift, zeros, ones, epsilon=0.0)


def _log_of_mean_probability(graph: NewClassifier, logits: Sequence[Value]) -> Value:
    """Relative to each class's best member, so that nothing underflows."""
    logs = [graph.add("LogSoftmax", member) for member in logits]
    best = reduce(partial(graph.add, "Max"), logs)
    shares = [graph.add("Exp", graph.add("Sub", member, best)) for member in logs]
    return graph.add("Add", best, graph.add("Log", mean(graph, shares)))


class _FoldedLayer:
    """The layer that stands at the same place in each dynamic function."""

    def __init__(self, layers: Sequence[TimeLayer], size: Sequence[int], *, gain: float) -> None:
        self.like, self.size = layers[0], size
        convs, norms = [layer.conv for layer in layers], [layer.norm for layer in layers]
        self.weights = [array(conv.weight[:, int(self.like.timed) :]) for conv in convs]
        self.scales = [array(gain * norm.weight) for norm in norms]
        self.shifts = [array(gain * norm.bias) for norm in norms]
        if self.like.timed:
            ones, grouped = torch.ones(1, 1, *size), (self.like.norm.num_groups, -1)
            maps = [functional.conv2d(ones, conv.weight[:, :1], padding=conv.padding) for conv in convs]
            self.time_maps = [array(time_map).reshape(grouped) for time_map in maps]
            self.biases = [array(cast(torch.Tensor, conv.bias)) for conv in convs]

    def append(self, graph: NewClassifier, z: Value, t: float, pick: Pick) -> Value:
        weight, offset = pick(self.weights), None
        parameters = [weight]
        if self.like.timed and isinstance(weight, Value):  # TensorRT takes only a constant as a convolution's bias.
            by_channel = graph.add("Reshape", pick(self.time_maps), np.array([len(self.biases[0]), -1]))
            timed = graph.add("Mul", by_channel, np.float32(t))
            biased = graph.add("Add", timed, pick([bias[:, None] for bias in self.biases]))
            offset = graph.add("Reshape", biased, np.array(self.time_maps[0].shape))
        elif self.like.timed:
            parameters.append(pick(self.biases))
            offset = graph.add("Mul", pick(self.time_maps), np.float32(t)) if t else None
        y = graph.add("Conv", z, *parameters, **conv_attributes(self.like.conv))
        normal = _group_norm(graph, self.like.norm, y, self.size, pick(self.scales), pick(self.shifts), offset)
        return graph.add("Relu", normal)
