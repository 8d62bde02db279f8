"""One pass over the calibration images, which keeps all that the later steps need, in memory that does not grow."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .channels import channel_axis
from .layers import groups_of, weight_options
from .samples import Samples, traces

Floats = NDArray[np.floating[Any]]

_SLOTS = 32
_PATCHES = 8192
"""For each layer, over all the images."""
_BLOCK = 600
"""The most inputs of a layer whose covariance is kept together."""
_SIGMOID_IS_FLAT = 8.0


@dataclass(frozen=True)
class Channels:
    """What each channel of a tensor holds, and how much it matters."""

    extremes: Floats
    """`[2, slot, channel]`: how far it reaches below zero and above, in each of a few groups of images."""
    responses: Floats
    """For each extreme, the squared response of a logit to it, over the number of images."""
    sensitivity: Floats
    """The squared error in a logit that noise of variance 1 on all of a channel's values gives."""

    def divided(self, factors: Floats) -> "Channels":
        return Channels(self.extremes / factors, self.responses * factors**2, self.sensitivity * factors**2)


@dataclass(frozen=True)
class Patches:
    """The inputs that a layer's weights multiply, in the weights' order and cut into blocks."""

    count: int
    mean: Tensor
    """`[block, input]`"""
    products: Tensor
    """`[block, input, input]`: the mean of each product of two."""


@dataclass(frozen=True)
class Statistics:
    tensors: dict[str, Channels]
    layers: dict[str | None, Patches]
    """By node. Steps that share their weights share these too."""


def measure(model: ir.Model, samples: Samples, names: Collection[str], layers: Collection[ir.Node]) -> Statistics:
    """Gather statistics on `layers` and on `names`, which includes each layer's input. `model` has its shapes."""
    values, generator = ir.convenience.create_value_mapping(model.graph), torch.Generator().manual_seed(0)
    tensors, sums = {name: _ChannelSums(values[name]) for name in names}, dict[ir.Value | None, _PatchSums]()
    for layer in layers:
        sums.setdefault(layer.inputs[1], _PatchSums()).sharers.append(layer)
    for images, trace in traces(model, samples, sorted(names)):
        for name, (x, gradient) in trace.items():
            tensors[name].add(x, gradient, images)
        for patches in sums.values():
            count = math.ceil(_PATCHES * images / len(samples.images) / len(patches.sharers))
            for layer in patches.sharers:
                patches.add(layer, trace[str(layer.inputs[0] and layer.inputs[0].name)][0], count, generator)
        trace.clear()
    means = {weight: patches.means() for weight, patches in sums.items()}
    return Statistics(
        {name: each.means() for name, each in tensors.items()}, {layer.name: means[layer.inputs[1]] for layer in layers}
    )


class _ChannelSums:
    def __init__(self, value: ir.Value) -> None:
        self._axis, self._extent, self._images = channel_axis(value), _extent(value), 0

    def add(self, x: Tensor, gradient: Tensor, images: int) -> None:
        x, gradient = (self._by_image(each, images) for each in (x, gradient))
        if not self._images:
            self._extremes, self._responses = torch.zeros(2, 2, _SLOTS, x.shape[1])
            self._sensitivity, self._positions = torch.zeros(x.shape[1]), x.shape[2]
        where = torch.from_numpy(np.stack([x.numpy().argmin(axis=2), x.numpy().argmax(axis=2)], axis=2))
        extremes, responses = (each.gather(2, where).movedim(2, 0) for each in (x, gradient))
        extremes[0].neg_()
        self._sensitivity += torch.linalg.vector_norm(gradient, dim=2).square().sum(dim=0)
        for start in range(0, len(x), _SLOTS):
            found, weights = extremes[:, start : start + _SLOTS], responses[:, start : start + _SLOTS].square()
            slots = (self._images + start + torch.arange(found.shape[1])) % _SLOTS
            further = found > self._extremes[:, slots]
            self._responses[:, slots] = weights.where(further, self._responses[:, slots])
            self._extremes[:, slots] = found.where(further, self._extremes[:, slots])
        self._images += images

    def means(self) -> Channels:
        sensitivity = self._sensitivity.numpy() / self._images
        extremes = np.minimum(self._extremes.numpy(), np.array(self._extent, np.float32)[:, None, None])
        # An extreme may lie where nothing responds, and clipping would move it to where something does.
        responses = np.maximum(self._responses.numpy(), sensitivity / self._positions) / self._images
        # A record that several images reach is a wall, such as white or the 6 of ReLU6, with many values on it.
        records = extremes == extremes.max(axis=1, keepdims=True)
        walls = records & (records.sum(axis=1, keepdims=True) > 1)
        return Channels(extremes, np.where(walls, np.maximum(responses, sensitivity / _SLOTS), responses), sensitivity)

    def _by_image(self, x: Tensor, images: int) -> Tensor:
        """As `[image, channel, position]`."""
        x = torch.atleast_2d(x)
        x = x.unflatten(0, (math.gcd(images, len(x)), -1)).movedim(2 if self._axis == 1 else -1, 1)
        return x.flatten(2).contiguous()


def _extent(value: ir.Value) -> tuple[float, float]:
    """How far below zero and above it the tensor's readers still tell values apart."""
    readers = value.consumers()
    kinds = sorted(node.op_type for node in readers)
    if kinds == ["HardSwish"]:
        return 3, math.inf
    if kinds == ["Mul", "Sigmoid"] and any({*a.inputs} == {value, *b.outputs} for a, b in permutations(readers)):
        return _SIGMOID_IS_FLAT, math.inf
    extent = _SIGMOID_IS_FLAT if kinds == ["Sigmoid"] else math.inf
    return extent, extent


class _PatchSums:
    def __init__(self) -> None:
        self.sharers: list[ir.Node] = []
        self._count = 0

    def add(self, layer: ir.Node, x: Tensor, count: int, generator: torch.Generator) -> None:
        windows = _windows(layer, x) if layer.op_type == "Conv" else x.reshape(-1, 1, 1, x.shape[-1], 1)
        picks = torch.randperm(math.prod(windows.shape[:3]), generator=generator)[:count]
        patches = windows[torch.unravel_index(picks, windows.shape[:3])].flatten(2)
        channels, taps = patches.shape[1] // groups_of(layer), patches.shape[2]
        together = max(size for size in range(1, max(1, _BLOCK // taps) + 1) if channels % size == 0)
        blocks = patches.reshape(len(picks), -1, together * taps).transpose(0, 1)
        if not self._count:
            self._sum = torch.zeros(len(blocks), together * taps)
            self._products = torch.zeros(len(blocks), together * taps, together * taps)
        self._count += len(picks)
        self._sum += blocks.sum(dim=1)
        self._products.baddbmm_(blocks.mT, blocks)

    def means(self) -> Patches:
        return Patches(self._count, self._sum.div_(self._count), self._products.div_(self._count))


def _windows(conv: ir.Node, x: Tensor) -> Tensor:
    """A view of `[image, row, column, channel, kernel row, kernel column]`. Automatic padding is taken to be even."""
    options, given = weight_options(conv), conv.attributes
    assert options is not None
    dilations, strides = (given.get_ints(name, (1, 1)) for name in ("dilations", "strides"))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(options.shape[-2:], dilations, strict=True)]
    same = given.get_string("auto_pad", "").startswith("SAME")
    top, left, bottom, right = [span // 2 for span in spans] * 2 if same else given.get_ints("pads", (0, 0, 0, 0))
    x = functional.pad(x, (left, right, top, bottom)) if top or left or bottom or right else x
    windows = x.unfold(2, spans[0], strides[0]).unfold(3, spans[1], strides[1])
    return windows[..., :: dilations[0], :: dilations[1]].movedim(1, 3)
