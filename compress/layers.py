"""The layers of a graph that INT8 applies to, and the blocks in which they can be left in float."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graph import constant, downstream, made_by, upstream
from ..runtime.errors import InputError

MAX_BLOCKS = 12

_BULKY, _FEWEST_BULKY = 0.02, 2**14
"""A last layer with this share of the weights, and this many, would make the file larger and slower in float."""
_COSTLY, _FEWEST_COSTLY = 0.05, 10**7
"""A first layer with this share of the multiplications, and this many, would take a fifth of the time in float."""
_WEIGHT_RANKS = {"Conv": 4, "Gemm": 2, "MatMul": 2}


def output_axis(layer: ir.Node) -> int:
    return 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB") else 1


def input_name(node: ir.Node) -> str:
    return str(node.inputs[0] and node.inputs[0].name) if node.inputs else ""


def groups_of(layer: ir.Node) -> int:
    return layer.attributes.get_int("group", 1)


def is_depthwise(layer: ir.Node) -> bool:
    options = weight_options(layer)
    return layer.op_type == "Conv" and options is not None and options.shape[1:3] == (groups_of(layer), 1)


def multiplications(node: ir.Node) -> int:
    """Count the multiplications by the node's weights for one image. The graph must have its shapes."""
    if not has_weights(node) or (options := weight_options(node)) is None:
        return 0
    outputs = math.prod(size for size in list(node.outputs[0].shape or ())[1:] if isinstance(size, int))
    return options[0].size * max(1, outputs // options.shape[1 + output_axis(node)])


def stored_weight(layer: ir.Node) -> ir.Value | None:
    """Return the constant that holds the layer's weights, which the steps of an unrolled model share."""
    gather = made_by(layer.inputs[1], "Gather")
    return gather.inputs[0] if gather else layer.inputs[1]


def weight_options(layer: ir.Node) -> NDArray[np.float32] | None:
    """Return each weight that the layer may be given, along the first axis: only one, unless a path picks it."""
    weight = layer.inputs[1] if layer.op_type in _WEIGHT_RANKS else None
    if (array := constant(weight)) is not None:
        return array[None]
    gather = made_by(weight, "Gather")
    return constant(gather.inputs[0]) if gather and layer.graph and len(layer.graph.inputs) > 1 else None


def integer_layers(model: ir.Model, float_blocks: Collection[int] = ()) -> set[ir.Node]:
    return {node for index, block in enumerate(layer_blocks(model)) if index not in float_blocks for node in block}


def layer_blocks(model: ir.Model) -> list[list[ir.Node]]:
    """Group the layers into blocks, in order. The graph must have its shapes.

    Steps that share weights are one layer, and a BatchNorm or a pool goes with the layer that it feeds.
    """
    by_weights: dict[ir.Value | None, list[ir.Node]] = {}
    waiting: list[ir.Node] = []
    for node in _inner_layers(model.graph):
        waiting.append(node)
        options = weight_options(node)
        assert options is not None
        if node.op_type != "Conv" or (options[0, 0].size > 1 and np.ptp(options) > 0):
            by_weights.setdefault(stored_weight(node), []).extend(waiting)
            waiting = []
    layers = [*by_weights.values(), waiting] if waiting else list(by_weights.values())
    parts = np.array_split(np.arange(len(layers)), min(MAX_BLOCKS, len(layers)))
    return [[node for index in part for node in layers[index]] for part in parts]


def _inner_layers(graph: ir.Graph) -> list[ir.Node]:
    """Every layer with weights but a cheap first one and a small final dense one, unless there are no others.

    Rounding a first one's input puts a grid under the very perturbations that are audited.
    """
    if not (layers := list(filter(has_weights, graph))):
        raise InputError("the model has no convolution or dense layer to quantize: export it with --precision fp32")
    after = downstream(graph, (node.outputs[0] for node in layers))
    before = set(upstream(graph, *(node.inputs[0] for node in layers)))
    sizes = {stored_weight(node): np.asarray(weight_options(node)).size for node in layers}
    costly, bulky = max(_FEWEST_COSTLY, _COSTLY * sum(map(multiplications, layers))), _BULKY * sum(sizes.values())

    def worth_it(node: ir.Node) -> bool:
        if node.inputs[0] not in after:
            return multiplications(node) > costly
        return node in before or node.op_type == "Conv" or sizes[stored_weight(node)] > max(bulky, _FEWEST_BULKY)

    return list(filter(worth_it, layers)) or layers


def has_weights(node: ir.Node) -> bool:
    if (options := weight_options(node)) is None or options.dtype != np.float32:
        return False
    plain = all(node.attributes.get_float(factor, 1.0) == 1 for factor in ("alpha", "beta"))
    plain = plain and not node.attributes.get_int("transA") and constant(node.inputs[0]) is None
    if options.ndim != 1 + _WEIGHT_RANKS[node.op_type] or not plain:
        return False
    return all(np.shape(constant(bias)) == (options.shape[1 + output_axis(node)],) for bias in node.inputs[2:])  # type: ignore[arg-type]
