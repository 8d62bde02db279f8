"""Where a tensor's channels are, and which channels of different tensors have to change together."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..graph import constant, made_by

ELEMENTWISE = (
    *("Add", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Mish", "Mul"),
    *("PRelu", "Relu", "Sigmoid", "Softplus", "Sub", "Tanh"),
)

_SPATIAL = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")


def channel_axis(value: ir.Value) -> int:
    """Return the value's channel axis, 1 or -1, judged by the layers beside it, or else by those before it."""
    beside = {node.op_type for node in (value.producer(), *value.consumers()) if node}
    if beside & {"Conv", "BatchNormalization"}:
        return 1
    if len(value.shape or ()) != 4 or beside & {"MatMul", "LayerNormalization"}:
        return -1
    while (node := made_by(value, *ELEMENTWISE)) and (x := next((v for v in node.inputs if v and v.producer()), None)):
        value = x
    return -1 if made_by(value, "MatMul", "LayerNormalization") else 1


def width(value: ir.Value | None) -> int:
    """Return the value's number of channels, or 0 if that is not known."""
    count = value.shape[channel_axis(value)] if value and value.shape and len(value.shape) > 1 else 0
    return count if isinstance(count, int) else 0


def size(value: ir.Value) -> int:
    """Return the number of elements that `value` has for each image, as far as its shape is known."""
    return math.prod(side for side in list(value.shape or ())[1:] if isinstance(side, int))


def trailing(value: ir.Value) -> int:
    """Return the number of axes behind the value's channels."""
    return len(value.shape or ()) - 2 if channel_axis(value) == 1 else 0


def gated(node: ir.Node) -> ir.Value | None:
    """Return the input that `node` multiplies by one gate per channel, if `node` ends a squeeze-and-excite block."""
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op_type == "Mul" else ():
        squashed = made_by(gate, "Sigmoid", "HardSigmoid")
        if x and gate and squashed and squashed.inputs[0] is not x and size(gate) == width(gate) == width(x):
            return x if trailing(gate) == trailing(x) else None
    return None


def keeps_channels(node: ir.Node) -> bool:
    """Return whether the node pools, pads or reshapes its first input, and leaves each channel to itself."""
    x, y = node.inputs[0], node.outputs[0]
    if x is None or not width(x) or width(x) != width(y):
        return False
    if node.op_type in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
        return all(side == 1 for value in (x, y) for side in list(value.shape or ())[::-1][: trailing(value)])
    if channel_axis(x) != 1 or len(x.shape or ()) != 4:
        return False
    given = [constant(value) for value in node.inputs[1:] if value]
    if node.op_type in ("ReduceMean", "ReduceMax"):
        return len(given) == 1 and given[0] is not None and sorted(given[0] % 4) == [2, 3]
    if node.op_type == "Pad":
        zeros = len(given) == 1 or (len(given) == 2 and given[1] is not None and not given[1].any())
        return zeros and given[0] is not None and not given[0][[1, 5]].any()
    return node.op_type in _SPATIAL and channel_axis(y) == 1


def joins_channels(node: ir.Node) -> bool:
    """Return whether the node is a Concat along the channels."""
    y, rank = node.outputs[0], len(node.outputs[0].shape or ())
    if node.op_type != "Concat" or not width(y) or node.attributes["axis"].value % rank != channel_axis(y) % rank:
        return False
    return all(value and width(value) and trailing(value) == trailing(y) for value in node.inputs)


class ChannelSets:
    """A numbering of the channels of some tensors, in which channels that were tied get the same number."""

    def __init__(
        self,
        values: Iterable[ir.Value],
        ties: Iterable[tuple[Sequence[ir.Value], ir.Value]],
        folds: Iterable[tuple[ir.Value, int]] = (),
    ) -> None:
        """Number the channels of `values`. A tie has some tensors whose channels, side by side, are those of another.

        Each fold has a tensor, and a number of equal parts in which its channels are tied to each other.
        """
        ordered = sorted(values, key=lambda value: str(value.name))
        ends = np.cumsum([0, *map(width, ordered)])
        own = {value: np.arange(start, end) for value, start, end in zip(ordered, ends, ends[1:], strict=False)}
        pairs = [np.stack([np.concatenate([own[part] for part in parts]), own[whole]]) for parts, whole in ties]
        pairs += [np.stack([own[v], np.resize(own[v][: width(v) // parts], width(v))]) for v, parts in folds]
        self.count, sets = _components(ends[-1], pairs)
        self.of = {value: sets[channels] for value, channels in own.items()}
        """The set that each channel of a tensor is in."""
        _, family = _components(self.count, [np.stack([each[:-1], each[1:]]) for each in self.of.values()])
        families: dict[int, list[ir.Value]] = {}
        for value, each in self.of.items():
            families.setdefault(int(family[each[0]]), []).append(value)
        self.families = list(families.values())
        """The tensors, grouped so that no two groups share a set."""


def _components(count: int, pairs: Sequence[NDArray[np.integer]]) -> tuple[int, NDArray[np.int32]]:
    ends = np.concatenate([np.empty((2, 0), int), *pairs], axis=1)
    return connected_components(coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count)), directed=False)
