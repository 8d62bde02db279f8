"""Average pools, moved and respelled to cost less."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..build import Builder, rewrite, with_shapes
from ..walk import attributes, constant, made_by


def pool_first(model: ir.Model) -> ir.Model:
    """Swap a 1x1 Conv with the average pool after it: they commute, and the Conv then has a quarter of the pixels."""

    def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        if node.op_type != "AveragePool" or not (conv := made_by(node.inputs[0], "Conv")):
            return None
        x, weight = conv.inputs[0], constant(conv.inputs[1])
        plain = _is_plain(conv, "group", "strides") and _is_plain(node, "dilations")
        if not plain or weight is None or weight.shape[2:] != (1, 1):
            return None
        return new.copy(conv, *new.copy(node, x), *conv.inputs[1:])

    return rewrite(model, rule) if any(node.op_type == "AveragePool" for node in model.graph) else model


def pools_as_convs(model: ir.Model) -> ir.Model:
    """Respell an average pool before a convolution as a depthwise Conv, many times faster in INT8 on the CPU."""

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        x, readers, given = node.outputs[0], node.outputs[0].consumers(), attributes(node)
        if node.op_type != "AveragePool" or not _is_plain(node, "dilations") or len(x.shape or ()) != 4:
            return None
        if not isinstance(channels := list(x.shape or ())[1], int) or any(each.op_type != "Conv" for each in readers):
            return None
        kernel, strides = given["kernel_shape"], given.get("strides", (1, 1))
        average = np.full((channels, 1, *kernel), 1 / np.prod(kernel), np.float32)
        return new.add("Conv", node.inputs[0], average, group=channels, kernel_shape=kernel, strides=strides)

    return rewrite(with_shapes(model), rule) if any(node.op_type == "AveragePool" for node in model.graph) else model


def _is_plain(node: ir.Node, *ones: str) -> bool:
    """Without padding, and with those attributes at 1."""
    given = attributes(node)
    padded = any(given.get("pads", ())) or given.get("auto_pad", "VALID") not in ("VALID", "NOTSET")
    return not padded and not given.get("ceil_mode") and all(np.max(given.get(key, 1)) == 1 for key in ones)
