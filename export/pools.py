"""Average pools, moved and respelled to cost less."""

import numpy as np

from .graph import Graph, Node, Operand


def pool_first(graph: Graph, *, as_conv: bool = False) -> Graph:
    """A 1x1 convolution commutes with the average pool after it, and then has a quarter of the pixels to cover.

    `as_conv` spells that pool as a depthwise convolution, whose INT8 kernel is many times faster on the CPU.
    """
    pointwise: dict[str, tuple[Node, list[Operand]]] = {}

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
        if node.op == "Conv" and _is_plain(node, "group", "strides") and np.shape(inputs[1])[2:] == (1, 1):
            pointwise[node.output] = node, inputs
        if node.op != "AveragePool" or node.inputs[0] not in pointwise or not _is_plain(node, "dilations"):
            return None
        conv, (x, weight, *bias) = pointwise[node.inputs[0]]
        if as_conv:
            kernel, channels = tuple(node.attributes["kernel_shape"]), np.shape(weight)[1]
            average = np.full((channels, 1, *kernel), 1 / np.prod(kernel), np.float32)
            strides = node.attributes.get("strides", (1, 1))
            x = new.add("Conv", x, average, group=channels, kernel_shape=kernel, strides=strides)
        else:
            x = new.add("AveragePool", x, **node.attributes)
        return new.add("Conv", x, weight, *bias, **conv.attributes)

    return graph.rewrite(rule).pruned()


def _is_plain(node: Node, *ones: str) -> bool:
    """Without padding, and with those attributes at 1."""
    attributes = node.attributes
    padded = any(attributes.get("pads", ())) or attributes.get("auto_pad", b"VALID") not in (b"VALID", b"NOTSET")
    return not padded and not attributes.get("ceil_mode") and all(np.max(attributes.get(key, 1)) == 1 for key in ones)
