"""Where a graph's values lie between two steps of its grids: to leave out its rounding, or to aim at it."""

from collections.abc import Sequence

from onnx_ir import DataType, Node
from torch import Tensor

from .operators.quantized import in_steps

_CENTRES = {"Round": 0.0, "Floor": 0.5, "Ceil": -0.5}
_ON_A_GRID = {"RoundTrip", "QuantizeLinear", "DynamicQuantizeLinear", *_CENTRES}
_WHOLE = {DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16, DataType.INT32, DataType.INT64}


def on_a_grid(node: Node) -> bool:
    return node.op_type in _ON_A_GRID or (node.op_type == "Cast" and node.attributes.get_int("to") in _WHOLE)


def unrounded(node: Node, inputs: Sequence[Tensor | None], results: Sequence[Tensor]) -> Tensor:
    """Return the node's value without its rounding. What the node clips stays clipped."""
    error, step = _rounding_error(node, inputs, results)
    return results[0] if error is None else results[0] + step * error


def rippled(
    depth: float, sharpness: float, node: Node, inputs: Sequence[Tensor | None], results: Sequence[Tensor]
) -> Tensor:
    """Return the node's value, with a gradient that is steeper near a change of rounding, and flatter between.

    At a depth of 1 this is the slope of rounding under dither, which is the narrower the greater `sharpness` is.
    """
    value, (error, _) = results[0], _rounding_error(node, inputs, results)
    if error is None:
        return value
    # A value that comes in on the grid was rounded earlier, and this node does nothing to it.
    nearness = 2 * error.abs()
    ripple = ((sharpness + 1) * nearness**sharpness - 1) * (nearness > 2e-3)
    return value + depth * ripple * (value - value.detach())


def _rounding_error(
    node: Node, inputs: Sequence[Tensor | None], results: Sequence[Tensor]
) -> tuple[Tensor | None, float]:
    """What the node took off each value, from -0.5 to 0.5 steps, and the size of a step. Shapes are left alone."""
    x, value, step = inputs[0] if inputs else None, results[0].detach(), 1.0
    if not (on_a_grid(node) and x is not None and x.ndim > 1 and x.is_floating_point()):
        return None, step
    x = x.detach()
    if node.op_type in (*_CENTRES, "Cast"):
        error = (x - value - _CENTRES.get(node.op_type, 0.5 * x.sign())) * (x != value)
    else:
        scale, *zero = results[1:] or inputs[1:]
        assert scale is not None
        if node.op_type == "RoundTrip":
            error = (x - value) / (step := float(scale))
        else:
            where = {key: node.attributes[key].value for key in ("axis", "block_size") if key in node.attributes}
            error = in_steps(x, scale, *zero, **where) - value
    return error * (error.abs() <= 0.5), step
