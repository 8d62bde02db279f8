"""BatchNorm, respelled for FP16 and INT8."""

import numpy as np

from .graph import Graph, Node, Operand
from .serialize import describe


def fold_batch_norms(graph: Graph, *, as_conv: bool = False) -> Graph:
    """BatchNorm as a scale and a shift, so that no variance is left to overflow in FP16.

    `as_conv` spells them as a depthwise 1x1 convolution, which has an INT8 kernel on the CPU. It leaves those that end
    a GroupNorm, whose values are float already.
    """
    described = describe(graph) if any(node.op == "BatchNormalization" for node in graph.nodes) else {}
    reshaped = {node.output for node in graph.nodes if node.op == "Reshape" and as_conv}

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
        x = node.inputs[0]
        if node.op != "BatchNormalization" or described.get(x, (0, 0))[1] != 4 or x in reshaped:
            return None
        weight, bias, mean, variance = (np.reshape(value, (-1, 1, 1)) for value in inputs[1:])
        scale = weight / np.sqrt(variance + np.float32(node.attributes.get("epsilon", 1e-5)))
        shift = bias - mean * scale
        if as_conv:
            return new.add("Conv", inputs[0], scale[:, None], shift.ravel(), group=len(scale), kernel_shape=(1, 1))
        return new.add("Add", new.add("Mul", inputs[0], scale), shift)

    return graph.rewrite(rule)
