"""A bilinear reduction of an image as two small matrix products."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..build import Builder, rewrite
from ..walk import constant

_LONGEST_PERIOD = 32


def resizes_as_products(model: ir.Model) -> ir.Model:
    """Respell each Resize of the input as matrix products. From 224 to 144 pixels, say, every 14 give 9 alike."""
    _, channels, *sides = (size if isinstance(size, int) else 0 for size in list(model.graph.inputs[0].shape or ()))

    def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        if node.op_type != "Resize" or len(node.inputs) != 3 or not ((x := node.inputs[0]) and x.is_graph_input()):
            return None
        scales, plain = constant(node.inputs[2]), {k: v.value for k, v in node.attributes.items()} == {"mode": "linear"}
        if not plain or scales is None or (scales[:2] != 1).any() or (scales > 1).any():
            return None
        height, width = wanted = np.rint(sides * scales[2:]).astype(int)
        down, across = map(_period, sides, wanted)
        if not np.allclose(sides * scales[2:], wanted, 0, 1e-3) or max(*down.shape, *across.shape) > _LONGEST_PERIOD:
            return None
        rows = new.add("MatMul", down, new.add("Reshape", x, np.array([-1, down.shape[1], sides[1]])))
        both = new.add("MatMul", new.add("Reshape", rows, np.array([-1, across.shape[1]])), across.T.copy())
        return [new.add("Reshape", both, np.array([-1, channels, height, width]))]

    return rewrite(model, rule)


def _period(old: int, new: int) -> NDArray[np.float32]:
    """`[output, input]`: the weights of the shortest stretch of a side that repeats."""
    old, new = (side // math.gcd(old, new) for side in (old, new))
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    return np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(old))).astype(np.float32)
