"""Normalisation layers, spelled in the operators that each engine runs fastest."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from .graph import Graph, Node, Operand
from .serialize import describe


def group_norm(
    graph: Graph,
    norm: nn.GroupNorm,
    x: str,
    size: Sequence[int],
    scale: Operand,
    shift: Operand,
    offset: Operand | None = None,
) -> str:
    """The norm of `x + offset`, as InstanceNormalization over reshaped groups, which every TensorRT reads and fuses.

    The Reshape comes first so that ONNX Runtime transposes an INT8 convolution's output while it is still bytes.
    """
    groups, channels = norm.num_groups, norm.num_channels
    grouped = graph.add("Reshape", x, np.array([0, groups, channels // groups * int(np.prod(size))]))
    if offset is not None:
        grouped = graph.add("Add", grouped, offset)
    ones, zeros = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    normal = graph.add("InstanceNormalization", grouped, ones[:groups], zeros[:groups], epsilon=norm.eps)
    normal = graph.add("Reshape", normal, np.array([0, channels, *size]))
    if isinstance(scale, str):
        scale, shift = (graph.add("Reshape", value, np.array([-1, 1, 1])) for value in (scale, shift))
        return graph.add("Add", graph.add("Mul", normal, scale), shift)
    # One pass over memory, where Mul and Add take two.
    return graph.add("BatchNormalization", normal, scale, shift, zeros, ones, epsilon=0.0)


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
