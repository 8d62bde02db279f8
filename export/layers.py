"""The layers of a graph that INT8 applies to, and the blocks in which they can be left in float."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError
from .graph import Graph, Node

MAX_BLOCKS = 12

_WEIGHT_RANKS = {"Conv": 4, "Gemm": 2, "MatMul": 2}


def channel_axis(layer: Node) -> int:
    return 0 if layer.op == "Conv" or layer.attributes.get("transB") else 1


def weight_options(graph: Graph, layer: Node) -> NDArray[np.float32] | None:
    """Along the first axis, each weight that the layer may be given: one, unless a path picks it."""
    name = layer.inputs[1] if layer.op in _WEIGHT_RANKS else ""
    if name in graph.constants:
        return graph.constants[name][None]
    gathered = graph.paths and next((n for n in graph.nodes if n.output == name and n.op == "Gather"), None)
    return graph.constants.get(gathered.inputs[0]) if gathered else None


def integer_layers(graph: Graph, float_blocks: Collection[int] = ()) -> dict[str, Node]:
    blocks = layer_blocks(graph)
    return {node.output: node for index, block in enumerate(blocks) if index not in float_blocks for node in block}


def layer_blocks(graph: Graph) -> list[list[Node]]:
    """In order. Steps that share weights are one layer, and a BatchNorm or a pool goes with the layer that it feeds."""
    by_weights: dict[int, list[Node]] = {}
    waiting: list[Node] = []
    for node in _inner_layers(graph):
        waiting.append(node)
        options = weight_options(graph, node)
        assert options is not None
        if node.op != "Conv" or (options[0, 0].size > 1 and np.ptp(options) > 0):
            by_weights.setdefault(hash(options.tobytes()), []).extend(waiting)
            waiting = []
    layers = [*by_weights.values(), waiting] if waiting else list(by_weights.values())
    parts = np.array_split(np.arange(len(layers)), min(MAX_BLOCKS, len(layers)))
    return [[node for index in part for node in layers[index]] for part in parts]


def _inner_layers(graph: Graph) -> list[Node]:
    """Every layer with weights but the first and a final dense one, on each branch, unless there are no others.

    Both are cheap. Rounding a first one's input would put a grid under the very perturbations being audited.
    """

    def has_weights(node: Node) -> bool:
        options, biases = weight_options(graph, node), [graph.constants.get(name) for name in node.inputs[2:]]
        plain = all(node.attributes.get(factor, 1) == 1 for factor in ("alpha", "beta"))
        if options is None or options.dtype != np.float32 or options.ndim != 1 + _WEIGHT_RANKS[node.op] or not plain:
            return False
        return all(bias is not None and bias.shape == (options.shape[1 + channel_axis(node)],) for bias in biases)

    layers = [node for node in graph.nodes if has_weights(node)]
    if not layers:
        raise InputError("the model has no convolution or dense layer to quantize: export it with --precision fp32")
    weighted, after_layer, before_layer = {node.output for node in layers}, set(), set()
    for node in graph.nodes:
        if any(name in weighted or name in after_layer for name in node.inputs):
            after_layer.update(node.outputs)
    for node in reversed(graph.nodes):
        if node.output in weighted or before_layer.intersection(node.outputs):
            before_layer.update(node.inputs)
    return [n for n in layers if n.output in after_layer and (n.output in before_layer or n.op == "Conv")] or layers
