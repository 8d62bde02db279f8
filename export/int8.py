"""INT8 convolutions and dense layers in Q/DQ form. The two targets need different files.

ONNX Runtime's CPU kernels want uint8 activations on both sides of a convolution and an int32 bias.
TensorRT rejects all three: it wants symmetric int8 on the inputs alone, and a float bias.
"""

from abc import ABC, abstractmethod
from collections import Counter
from typing import ClassVar

import numpy as np

from ..runtime.images import Batch
from ..runtime.manifest import Target, Tuning
from .graph import Graph, Node, Operand
from .layers import channel_axis, integer_layers, weight_options
from .norms import fold_batch_norms
from .pools import pool_first
from .ranges import Calibration, Ranges

Grid = tuple[np.float32, np.integer]
"""A scale and a zero point."""

# Keeps the scale of a dead channel or tensor positive.
_SMALLEST_RANGE = 1e-6
_LARGEST_BIAS = 2**30


class Quantizer(ABC):
    """Makes INT8 graphs of one float graph, calibrated on one set of images."""

    weight_levels: ClassVar[int]
    rounds_outputs: ClassVar[bool]
    """Whether a convolution's output is rounded as well as its input."""

    def __init__(self, graph: Graph, images: Batch) -> None:
        self.graph = pool_first(fold_batch_norms(graph, as_conv=self.rounds_outputs), as_conv=self.rounds_outputs)
        self._calibration = Calibration(self.graph, images)

    @abstractmethod
    def quantize(self, tuning: Tuning) -> Graph: ...


class TensorRtQuantizer(Quantizer):
    weight_levels, rounds_outputs = 127, False

    def quantize(self, tuning: Tuning) -> Graph:
        layers = integer_layers(self.graph, tuning.float_blocks)
        ranges = self._calibration.ranges((node.inputs[0] for node in layers.values()), tuning.clipping)

        def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
            if node.output not in layers:
                return None
            x, weight, *bias = inputs
            (low, high), axis, options = ranges[node.inputs[0]], channel_axis(node), weight_options(self.graph, node)
            assert options is not None
            x = _round_trip(new, x, (np.float32(max(-low, high, _SMALLEST_RANGE) / 127), np.int8(0)))
            scales = _weight_scales(options, 1 + axis, self.weight_levels)
            if isinstance(weight, str):
                weight = _round_trip(new, weight, (scales, np.zeros(len(scales), np.int8)), axis=axis)
            else:
                weight = _per_channel(new, weight, scales, np.int8, axis)
            return new.add(node.op, x, weight, *bias, **node.attributes)

        return self.graph.rewrite(rule)


class CpuQuantizer(Quantizer):
    # x86 without VNNI adds two products in 16 bits and saturates. 2 * 255 * 64 fits; 2 * 255 * 127 does not.
    weight_levels, rounds_outputs = 64, True

    def quantize(self, tuning: Tuning) -> Graph:
        graph, layers = self.graph, integer_layers(self.graph, tuning.float_blocks)
        integer_inputs, integer_outputs = _integer_region(graph, layers)
        tensors = sorted(integer_outputs.union(*integer_inputs.values()))
        ranges = _shared_across_joins(graph, self._calibration.ranges(tensors, tuning.clipping))
        grids = {name: _unsigned_grid(*limits) for name, limits in ranges.items()}
        left_in_float = integer_layers(graph).keys() - layers.keys()
        # Rounding to a grid that starts at zero is a Relu already. ONNX Runtime sees that, but not inside a branch.
        read_as_float = {name for node in graph.nodes if node.output not in integer_inputs for name in node.inputs}
        rounded = grids.keys() - (read_as_float - integer_outputs)
        redundant = {n.output for n in graph.nodes if n.op == "Relu" and n.output in rounded and not grids[n.output][1]}

        def rule(new: Graph, node: Node, inputs: list[Operand]) -> str:
            # Rounded for this reader only: another, such as APODE's running sum, keeps the float value.
            for index, name in enumerate(integer_inputs.get(node.output, ())):
                if name not in integer_outputs:
                    inputs[index] = _round_trip(new, inputs[index], grids[name])
            pools_floats = node.op == "MaxPool" and node.inputs[0] not in integer_outputs
            if pools_floats and node.output in grids and len(node.attributes["kernel_shape"]) == 2:
                inputs[0] = _round_trip(new, _pin_channels_last(new, inputs[0]), grids[node.output])
            if node.output in layers:
                inputs[1:] = _integer_parameters(new, grids[node.inputs[0]][0], channel_axis(node), *inputs[1:])
            elif node.output in left_in_float and node.inputs[0] in integer_outputs:
                # Right behind DequantizeLinear, ONNX Runtime would quantize the layer's weights by itself.
                inputs[0] = new.add("Sum", inputs[0])
            output = str(inputs[0]) if node.output in redundant else new.add(node.op, *inputs, **node.attributes)
            return _round_trip(new, output, grids[node.output]) if node.output in integer_outputs else output

        return graph.rewrite(rule)


QUANTIZERS: dict[Target, type[Quantizer]] = {"cpu": CpuQuantizer, "tensorrt": TensorRtQuantizer}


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
    scales = _weight_scales(weight, axis, CpuQuantizer.weight_levels)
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


def _round_trip(graph: Graph, x: Operand, grid: tuple[Operand, Operand], **attributes: int) -> str:
    return graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, *grid, **attributes), *grid, **attributes)


def _per_channel(graph: Graph, values: Operand, scales: np.ndarray, dtype: type[np.integer], axis: int) -> str:
    stored = np.rint(np.asarray(values).swapaxes(axis, -1) / scales).swapaxes(axis, -1).astype(dtype)
    return graph.add("DequantizeLinear", stored, scales, np.zeros(len(scales), dtype), axis=axis)
