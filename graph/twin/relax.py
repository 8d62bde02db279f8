"""Ways round flat spots in a graph: leave out its tail, and let the rest leak gradient."""

from collections.abc import Callable, Mapping, Sequence

import torch
from onnx_ir import Node, Value
from torch import Tensor

Saturation = tuple[float | None, float | None]
"""The scores below which, and above which, a graph gives every class the same output. None where it never does."""


_LEAK = 0.01
_FAR = 1e6
_SATURATING = {
    *("Clip", "Erf", "HardSigmoid", "Max", "Min", "Relu", "RoundTrip", "Sigmoid", "Softmax", "Softsign", "Tanh"),
}
_COMPARING = {"Greater": 1, "GreaterOrEqual": 1, "Less": -1, "LessOrEqual": -1}

_RESHAPING = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_RISING = {
    *("Add", "Cast", "Ceil", "Clip", "DequantizeLinear", "Exp", "Floor", "Log", "LogSoftmax", "QuantizeLinear"),
    *("Relu", "Round", "RoundTrip", "Sigmoid", "Softmax", "Sub", "Tanh"),
}


def scores_behind(output: Value, constants: Mapping[Value, Tensor]) -> Value:
    """Find the earliest value that ranks the classes as `output` does, before a final softmax, rounding or clip."""
    while (node := output.producer()) and (first := node.inputs[0]) and first not in constants:
        others = [constants.get(value) for value in node.inputs[1:] if value]
        scalars = [float(value) for value in others if value is not None and value.numel() == 1]
        rising = node.op_type in _RISING or (node.op_type in ("Mul", "Div") and all(value > 0 for value in scalars))
        if node.op_type not in _RESHAPING and not (rising and len(scalars) == len(others)):
            break
        output = first
    return output


def find_saturation(scores: Tensor, finish: Callable[[Tensor], Tensor], classes: int) -> Saturation:
    """Return the scores below and above which `finish`, the graph's tail, gives every class the same output.

    Leaving out the tail hides these ties from an attack, and argmax settles a tie for the earlier class.
    """

    def bound(sign: int) -> float | None:
        def tied(level: float) -> bool:
            rows = torch.full((scores.numel() // classes, classes), sign * level, device=scores.device)
            rows[:, 1] += sign * _FAR
            first, second = finish(rows.view(scores.shape)).flatten()[:2]
            return bool(first == second)

        return sign * crossing(tied) if tied(_FAR) else None

    return bound(-1), bound(1)


def crossing(holds: Callable[[float], bool]) -> float:
    """Find by bisection the lowest score from which a condition holds."""
    below, above = -_FAR, _FAR
    for _ in range(40):
        middle = (below + above) / 2
        below, above = (below, middle) if holds(middle) else (middle, above)
    return above


def leaking(node: Node, inputs: Sequence[Tensor | None], results: Sequence[Tensor]) -> Tensor:
    """Return the node's value, leaking a little input gradient where it has none (BPDA, Athalye et al. 2018)."""
    x, value = inputs[0] if inputs else None, results[0]
    if x is None or not x.is_floating_point():
        return value
    if node.op_type in ("Sin", "Cos"):  # A small, fast ripple has a slope that drowns the useful one.
        return value.detach()
    if node.op_type in _COMPARING and inputs[1] is not None:
        x = _COMPARING[node.op_type] * (x - inputs[1])
    elif node.op_type == "Lookup" and (table := inputs[1]) is not None:
        x = x * (table[-1] - table[0]) / len(table)
    elif node.op_type == "QuantizeLinear" and inputs[1] is not None:
        x = x / inputs[1].mean()
    elif node.op_type not in _SATURATING:
        return value
    x = x.nan_to_num()
    return value + _LEAK * (x - x.detach())
