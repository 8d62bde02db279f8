"""BatchNorm and GroupNorm, respelled for FP16 and INT8."""

import numpy as np
import onnx_ir as ir

from ..build import Builder, rewrite, with_shapes
from ..walk import constant, made_by

_WIDEST_POOLED = 256
"""The matrix that averages each group's channels grows with the square of their number."""


def fold_batch_norms(model: ir.Model, *, as_conv: bool = False) -> ir.Model:
    """Respell each BatchNorm as a scale and a shift, so that no variance is left to overflow in FP16.

    `as_conv` spells the two as a depthwise 1x1 convolution, which has an INT8 kernel on the CPU. It leaves any
    BatchNorm that ends a GroupNorm, whose values are float already.
    """

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type != "BatchNormalization" or len(node.outputs[0].shape or ()) != 4:
            return None
        x, parameters = node.inputs[0], [array for value in node.inputs[1:] if (array := constant(value)) is not None]
        if len(parameters) < 4 or (as_conv and made_by(x, "Reshape")):
            return None
        weight, bias, mean, variance = (array.reshape(-1, 1, 1) for array in parameters)
        scale = weight / np.sqrt(variance + np.float32(node.attributes.get_float("epsilon", 1e-5)))
        shift = bias - mean * scale
        if as_conv:
            return new.add("Conv", x, scale[:, None], shift.ravel(), group=len(scale), kernel_shape=(1, 1))
        return new.add("Add", new.add("Mul", x, scale), shift)

    return rewrite(with_shapes(model), rule) if any(n.op_type == "BatchNormalization" for n in model.graph) else model


def group_norms_as_pools(model: ir.Model) -> ir.Model:
    """Respell each GroupNorm with pools that give each channel's mean and mean square.

    An engine finds both without leaving its channels-last layout. The variance is then a difference, which takes FP32.
    """

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type != "Reshape" or not (norm := made_by(node.inputs[0], "InstanceNormalization")):
            return None
        add, (scale, shift) = made_by(norm.inputs[0], "Add"), map(constant, norm.inputs[1:])
        grouping, sides = made_by((add or norm).inputs[0], "Reshape"), sides_of.get(node.name)
        if scale is None or shift is None or (scale != 1).any() or shift.any():
            return None
        if not grouping or not sides or sides != sides_of.get(grouping.name) or sides[0] % len(scale):
            return None
        x, (channels, *size), each = grouping.inputs[0], sides, sides[0] // len(scale)
        if add and (offset := add.inputs[1]):
            if list(offset.shape or ()) != [len(scale), each * size[0] * size[1]]:
                return None
            x = new.add("Add", x, new.add("Reshape", offset, np.array([1, *sides])))
        averaging = np.kron(np.eye(len(scale)), np.full((each, each), 1 / each)).astype(np.float32)

        def by_group(value: ir.Value | None) -> ir.Value:
            pooled = new.add("Flatten", new.add("AveragePool", value, kernel_shape=size))
            return new.add("Reshape", new.add("MatMul", pooled, averaging), np.array([-1, channels, 1, 1]))

        mean, epsilon = by_group(x), np.float32(norm.attributes.get_float("epsilon", 1e-5))
        variance = new.add("Relu", new.add("Sub", by_group(new.add("Mul", x, x)), new.add("Mul", mean, mean)))
        gain = new.add("Pow", new.add("Add", variance, epsilon), np.float32(-0.5))
        return new.add("Mul", new.add("Sub", x, mean), gain)

    if not any(node.op_type == "InstanceNormalization" for node in model.graph):
        return model
    model = with_shapes(model)
    sides_of = {node.name: _image_sides(node) for node in model.graph if node.op_type == "Reshape"}
    return rewrite(model, rule)


def _image_sides(reshape: ir.Node) -> list[int] | None:
    """The channels, height and width of whichever of its ends is an image, if those are known and it is narrow."""
    for value in (reshape.inputs[0], reshape.outputs[0]):
        sides = list((value and value.shape) or ())[1:]
        if len(known := [side for side in sides if isinstance(side, int)]) == len(sides) == 3:
            return known if known[0] <= _WIDEST_POOLED else None
    return None
