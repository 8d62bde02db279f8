"""INT8 convolutions and dense layers in Q/DQ form. The two targets need different files.

ONNX Runtime's CPU kernels want uint8 activations on both sides of a convolution and an int32 bias.
TensorRT rejects all three: it wants symmetric int8 on the inputs alone, and a float bias.
"""

from collections import Counter

import numpy as np

from ..runtime.errors import InputError
from ..runtime.images import Batch
from .calibrate import Ranges, measure_ranges
from .graph import KEEP_FLOAT, Graph, Node, Operand

Grid = tuple[np.float32, np.integer]
"""A scale and a zero point."""

# Keeps the scale of a dead channel or tensor positive.
_SMALLEST_RANGE = 1e-6
_LARGEST_BIAS = 2**30
_WEIGHT_RANKS = {"Conv": 4, "Gemm": 2, "MatMul": 2}
# x86 without VNNI adds two products in 16 bits and saturates. 2 * 255 * 64 fits; 2 * 255 * 127 does not.
_CPU_WEIGHT_LEVELS = 64


def quantize_for_tensorrt(graph: Graph, images: Batch) -> Graph:
    layers = _inner_layers(graph)
    ranges = measure_ranges(graph, (node.inputs[0] for node in layers.values()), images)

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
        if node.output not in layers:
            return None
        x, weight, *bias = inputs
        (low, high), axis = ranges[node.inputs[0]], _channel_axis(node)
        x = _round_trip(new, x, (np.float32(max(-low, high, _SMALLEST_RANGE) / 127), np.int8(0)))
        weight = _per_channel(new, weight, _weight_scales(weight, axis, 127), np.int8, axis)
        return new.add(node.op, x, weight, *bias, **node.attributes)

    return graph.rewrite(rule)


def quantize_for_cpu(graph: Graph, images: Batch) -> Graph:
    layers = _inner_layers(graph)
    integer_inputs, integer_outputs = _integer_region(graph, layers)
    tensors = sorted(integer_outputs.union(*integer_inputs.values()))
    ranges = _shared_across_joins(graph, measure_ranges(graph, tensors, images))
    grids = {name: _unsigned_grid(*limits) for name, limits in ranges.items()}

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str:
        # Rounded for this reader only: another, such as APODE's running sum, keeps the float value.
        for index, name in enumerate(integer_inputs.get(node.output, ())):
            if name not in integer_outputs:
                inputs[index] = _round_trip(new, inputs[index], grids[name])
        pools_floats = node.op == "MaxPool" and node.inputs[0] not in integer_outputs
        if pools_floats and node.output in grids and len(node.attributes["kernel_shape"]) == 2:
            inputs[0] = _round_trip(new, _pin_channels_last(new, inputs[0]), grids[node.output])
        if node.output in layers:
            inputs[1:] = _integer_parameters(new, grids[node.inputs[0]][0], _channel_axis(node), *inputs[1:])
        output = new.add(node.op, *inputs, **node.attributes)
        return _round_trip(new, output, grids[node.output]) if node.output in integer_outputs else output

    return graph.rewrite(rule)


def _inner_layers(graph: Graph) -> dict[str, Node]:
    """Every layer with weights but the first and a final dense one, on each branch, unless there are no others.

    Both are cheap. Rounding a first one's input would put a grid under the very perturbations being audited.
    """

    def has_weights(node: Node) -> bool:
        weight, *bias = [graph.constants.get(name) for name in node.inputs[1:]] or [None]
        plain = all(node.attributes.get(factor, 1) == 1 for factor in ("alpha", "beta"))
        if weight is None or weight.dtype != np.float32 or weight.ndim != _WEIGHT_RANKS.get(node.op) or not plain:
            return False
        return all(b is not None and b.shape == (weight.shape[_channel_axis(node)],) for b in bias)

    layers = [node for node in graph.nodes if has_weights(node) and not node.attributes.get(KEEP_FLOAT)]
    if not layers:
        raise InputError("the model has no convolution or dense layer to quantize: export it with --precision fp32")
    weighted, after_layer, before_layer = {node.output for node in layers}, set(), set()
    for node in graph.nodes:
        if any(name in weighted or name in after_layer for name in node.inputs):
            after_layer.update(node.outputs)
    for node in reversed(graph.nodes):
        if node.output in weighted or before_layer.intersection(node.outputs):
            before_layer.update(node.inputs)
    inner = [n for n in layers if n.output in after_layer and (n.output in before_layer or n.op == "Conv")]
    return {node.output: node for node in inner or layers}


def _channel_axis(layer: Node) -> int:
    return 0 if layer.op == "Conv" or layer.attributes.get("transB") else 1


def _integer_region(graph: Graph, layers: dict[str, Node]) -> tuple[dict[str, tuple[str, ...]], set[str]]:
    """The nodes that run on integers, with the activations that each reads; and the tensors that they write."""
    readers = Counter(name for node in graph.nodes for name in node.inputs)
    ops = {node.output: node.op for node in graph.nodes}
    inputs: dict[str, tuple[str, ...]] = {}
    outputs: set[str] = set()
    activations = {"images"}
    for node in graph.nodes:
        first = node.inputs[0]
        if activations.intersection(node.inputs):
            activations.update(node.outputs)
        joins = node.op in ("Add", "Concat", "AveragePool") and activations.issuperset(node.inputs)
        if node.output in layers:
            inputs[node.output] = (first,)
            if node.op != "Conv":  # A dense layer's kernel can write floats, which saves a rounding.
                continue
        elif joins and outputs.intersection(node.inputs):
            inputs[node.output] = node.inputs
        elif node.op in ("Relu", "Clip") and first in outputs and ops[first] in ("Add", "Conv") and readers[first] == 1:
            outputs.remove(first)  # Rounding after the activation spends no levels on values that it cuts off.
        else:
            continue
        outputs.add(node.output)
    return inputs, outputs - {graph.output}


def _shared_across_joins(graph: Graph, ranges: Ranges) -> Ranges:
    """One range for all the tensors that Concat links, so that a join copies bytes and rounds nothing twice."""
    groups = {name: {name} for name in ranges}
    for node in graph.nodes:
        if node.op == "Concat" and ranges.keys() >= {node.output, *node.inputs}:
            merged = groups[node.output].union(*(groups[name] for name in node.inputs))
            groups.update(dict.fromkeys(merged, merged))
    return {
        name: (min(ranges[member][0] for member in group), max(ranges[member][1] for member in group))
        for name, group in groups.items()
    }


def _pin_channels_last(graph: Graph, x: Operand) -> str:
    """The same tensor, behind transposes that cannot cancel each other.

    ONNX Runtime keeps everything downstream channels-last only if it starts out so. Otherwise it pools with
    a slow kernel, and transposes there and back at every dense layer.
    """
    nhwc = graph.add("Reshape", graph.add("Transpose", x, perm=(0, 2, 3, 1)), np.zeros(4, np.int64))
    return graph.add("Transpose", nhwc, perm=(0, 3, 1, 2))


def _integer_parameters(graph: Graph, x_scale: np.float32, axis: int, weight: Operand, *bias: Operand) -> list[Operand]:
    scales = _weight_scales(weight, axis, _CPU_WEIGHT_LEVELS)
    if not bias:
        return [_per_channel(graph, weight, scales, np.int8, axis)]
    # A channel whose weights have decayed to nothing must still fit its bias into int32.
    scales = np.maximum(scales, np.abs(bias[0]) / (x_scale * np.float32(_LARGEST_BIAS)))
    return [
        _per_channel(graph, weight, scales, np.int8, axis),
        _per_channel(graph, bias[0], x_scale * scales, np.int32, 0),
    ]


def _unsigned_grid(low: float, high: float) -> Grid:
    scale = np.float32(max(high - low, _SMALLEST_RANGE) / 255)
    return scale, np.uint8(round(-low / scale))


def _weight_scales(weight: Operand, axis: int, levels: int) -> np.ndarray:
    channels = np.abs(weight).swapaxes(0, axis)
    return np.maximum(channels.reshape(len(channels), -1).max(axis=1), np.float32(_SMALLEST_RANGE)) / np.float32(levels)


def _round_trip(graph: Graph, x: Operand, grid: Grid) -> str:
    return graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, *grid), *grid)


def _per_channel(graph: Graph, values: Operand, scales: np.ndarray, dtype: type[np.integer], axis: int) -> str:
    stored = np.rint(np.asarray(values).swapaxes(axis, -1) / scales).swapaxes(axis, -1).astype(dtype)
    return graph.add("DequantizeLinear", stored, scales, np.zeros(len(scales), dtype), axis=axis)
