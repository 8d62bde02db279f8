"""Writing grids and integer weights into a graph, as QuantizeLinear and DequantizeLinear."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ..graph import Builder, Operand, constant, made_by, rewrite
from .half import half_scales
from .layers import input_name, output_axis, weight_options
from .placement import Placement
from .ranges import SMALLEST_RANGE, Grid
from .rounding import LEVELS, IntegerWeights


def write_qdq(
    model: ir.Model, placement: Placement, grids: Mapping[str, Grid], weights: Mapping[str | None, IntegerWeights]
) -> ir.Model:
    """Write the grids and weights into a copy of `model`. `weights` is by node, without those that a path picks."""
    strict, firsts = placement.scheme.rounds_outputs, {node.name: input_name(node) for node in model.graph}
    pools = (node for node in model.graph if node.op_type == "MaxPool")
    pooled = {input_name(node) for node in pools if len(node.attributes["kernel_shape"].value) == 2}
    activated = {input_name(n) for n in model.graph if n.op_type in ("Relu", "Clip") and n.outputs[0].name not in grids}

    def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        inputs: list[Operand] = list(node.inputs)
        first, output = firsts[node.name], str(node.outputs[0].name)
        if node.name in weights:
            inputs[1:] = _parameters(new, node, weights[node.name], grids[first][0] if strict else None)
        elif node.name in placement.layers:
            inputs[1] = _picked_weights(new, node, half=placement.scheme.half)
        elif strict and first in grids and weight_options(node) is not None:
            # Right behind DequantizeLinear, ONNX Runtime would quantize the layer's weights by itself.
            inputs[0] = new.add("Sum", inputs[0])
        elif output not in grids:
            return None
        if output not in grids:
            # ONNX Runtime runs a dense layer in float if it sees a Relu behind it that is not rounded.
            hidden = strict and node.op_type == "Gemm" and output in activated
            return [new.add("Sum", y) if hidden else y for y in new.copy(node, *inputs)]
        # Rounding to a grid that starts at zero is a Relu already. ONNX Runtime sees that, but not inside a branch.
        idle = node.op_type == "Identity" or (strict and node.op_type == "Relu" and not grids[output][1])
        x, *others = node.inputs[:1] if idle else new.copy(node, *inputs)
        if strict and output in pooled and node.name not in placement.fused:
            x = _pin_channels_last(new, x)
        return [_round_trip(new, x, grids[output]), *filter(None, others)]

    return rewrite(model, rule)


def _parameters(new: Builder, layer: ir.Node, weights: IntegerWeights, x_scale: np.float32 | None) -> list[Operand]:
    """With `x_scale`, the bias is int32."""
    weight = _dequantized(new, weights.levels, weights.scales, output_axis(layer))
    if layer.op_type == "MatMul":
        return [weight]
    bias = sum((np.asarray(constant(value)) for value in layer.inputs[2:]), weights.shift)
    if x_scale is None:
        return [weight, bias]
    scales = x_scale * weights.scales
    return [weight, _dequantized(new, np.rint(bias / scales).astype(np.int32), scales, 0)]


def _picked_weights(new: Builder, layer: ir.Node, *, half: bool) -> ir.Value:
    """They are rounded in the graph, to scales that suit whichever is picked."""
    picked, options, axis = layer.inputs[1], np.asarray(weight_options(layer)), output_axis(layer)
    sizes = np.abs(np.moveaxis(options, 1 + axis, 0))
    scales = sizes.reshape(len(sizes), -1).max(axis=1).clip(SMALLEST_RANGE) / LEVELS
    if half and (gather := made_by(picked, "Gather")):
        # They are stored on their grid, since storing one as FP16 could otherwise take it over to the next level.
        scales = half_scales(scales)
        steps = scales.reshape(-1, *[1] * (options.ndim - 2 - axis))
        picked = new.add("Gather", np.rint(options / steps) * steps, gather.inputs[1])
    return _round_trip(new, picked, (scales, np.zeros(len(scales), np.int8)), axis=axis)


def _pin_channels_last(new: Builder, x: Operand) -> ir.Value:
    """The same tensor, behind transposes that cannot cancel each other.

    ONNX Runtime keeps everything downstream channels-last only if it starts out so. Otherwise it pools with
    a slow kernel, and transposes there and back at every dense layer.
    """
    nhwc = new.add("Reshape", new.add("Transpose", x, perm=(0, 2, 3, 1)), np.zeros(4, np.int64))
    return new.add("Transpose", nhwc, perm=(0, 3, 1, 2))


def _round_trip(new: Builder, x: Operand, grid: tuple[Operand, Operand], **attributes: int) -> ir.Value:
    return new.add("DequantizeLinear", new.add("QuantizeLinear", x, *grid, **attributes), *grid, **attributes)


def _dequantized(new: Builder, stored: np.ndarray, scales: np.ndarray, axis: int) -> ir.Value:
    return new.add("DequantizeLinear", stored, scales, np.zeros(len(scales), stored.dtype), axis=axis)
