"""Normalisation layers, spelled in the operators that each engine runs fastest."""

import numpy as np

from .graph import KEEP_FLOAT, Graph, Node, Operand


def standard_norms(graph: Graph) -> Graph:
    """GroupNorm as InstanceNormalization over reshaped groups, which every TensorRT reads and fuses."""

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
        if node.op != "GroupNorm":
            return None
        x, scale, bias = inputs
        groups = node.attributes["groups"]
        grouped = new.add("Reshape", x, np.array([0, groups, -1], np.int64))
        ones, zeros = np.ones(groups, np.float32), np.zeros(groups, np.float32)
        normal = new.add("InstanceNormalization", grouped, ones, zeros, epsilon=node.attributes["epsilon"])
        return new.add("Add", new.add("Mul", new.add("Reshape", normal, new.add("Shape", x)), scale), bias)

    return graph.rewrite(rule)


def fold_batch_norms(graph: Graph, *, as_conv: bool = False) -> Graph:
    """BatchNorm as a scale and a shift, so that no variance is left to overflow in FP16.

    `as_conv` spells them as a depthwise 1x1 convolution, which has an INT8 kernel on the CPU.
    """

    described = graph.describe() if any(node.op == "BatchNormalization" for node in graph.nodes) else {}

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
        if node.op != "BatchNormalization" or described.get(node.inputs[0], (0, 0))[1] != 4:
            return None
        weight, bias, mean, variance = (np.reshape(value, (-1, 1, 1)) for value in inputs[1:])
        scale = weight / np.sqrt(variance + np.float32(node.attributes.get("epsilon", 1e-5)))
        shift = bias - mean * scale
        if as_conv:
            return new.add("Conv", inputs[0], scale[:, None], shift.ravel(), group=len(scale), kernel_shape=(1, 1))
        return new.add("Add", new.add("Mul", inputs[0], scale), shift)

    return graph.rewrite(rule)


def channels_last_norms(graph: Graph) -> Graph:
    """GroupNorm that ONNX Runtime can run between its channels-last INT8 convolutions.

    Its own norm kernels are channels-first, and the two transposes around each cost as much as the
    convolution. It cancels the transposes written here against those of the convolutions.
    """

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
        return _group_norm(new, *inputs, **node.attributes) if node.op == "GroupNorm" else None

    return graph.rewrite(rule)


def _group_norm(
    graph: Graph, x: Operand, scale: Operand, bias: Operand, *, groups: int, channels: int, epsilon: float
) -> str:
    size = channels // groups
    group_means = np.kron(np.eye(groups), np.full((size, size), 1 / size)).astype(np.float32)

    def mean(value: str) -> str:
        by_channel = graph.add("ReduceMean", value, np.array([1], np.int64))
        return graph.add("MatMul", by_channel, group_means, **{KEEP_FLOAT: True})

    nhwc = graph.add("Transpose", x, perm=(0, 2, 3, 1))
    rows = graph.add("Reshape", nhwc, np.array([0, -1, channels], np.int64))
    average = mean(rows)
    # E[x^2] - E[x]^2 saves a pass over x. Its rounding error is far below INT8's, but may dip under zero.
    variance = graph.add("Sub", mean(graph.add("Mul", rows, rows)), graph.add("Mul", average, average))
    deviation = graph.add("Sqrt", graph.add("Add", graph.add("Relu", variance), np.float32(epsilon)))
    gain = graph.add("Div", np.ravel(scale), deviation)
    offset = graph.add("Sub", np.ravel(bias), graph.add("Mul", average, gain))
    normal = graph.add("Add", graph.add("Mul", rows, gain), offset)
    return graph.add("Transpose", graph.add("Reshape", normal, graph.add("Shape", nhwc)), perm=(0, 3, 1, 2))
