"""Hard-swish and the hard sigmoid, in the spellings that one step or another needs."""

import numpy as np
import onnx_ir as ir

from ..build import Builder, rewrite
from ..walk import made_by


def join_hard_swish(model: ir.Model) -> ir.Model:
    """Join each hard-swish into one operator. OpenVINO fuses that into the layer before, but overlooks the pair."""

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        for x, other in (node.inputs, node.inputs[::-1]) if node.op_type == "Mul" else ():
            if (
                (gate := made_by(other, "HardSigmoid"))
                and gate.inputs[0] is x
                and np.allclose(_line(gate), (1 / 6, 0.5))
            ):
                return new.add("HardSwish", x)
        return None

    return rewrite(model, rule) if any(node.op_type == "HardSigmoid" for node in model.graph) else model


def clip_hard_sigmoids(model: ir.Model) -> ir.Model:
    """Respell hard sigmoids as arithmetic and a Clip, which OpenVINO fuses. Its own is a slow, separate pass."""

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type != "HardSigmoid":
            return None
        slope, middle = map(np.float32, _line(node))
        line = new.add("Add", new.add("Mul", node.inputs[0], slope), middle)
        return new.add("Clip", line, np.float32(0), np.float32(1))

    return rewrite(model, rule) if any(node.op_type == "HardSigmoid" for node in model.graph) else model


def _line(gate: ir.Node) -> tuple[float, float]:
    return gate.attributes.get_float("alpha", 0.2), gate.attributes.get_float("beta", 0.5)
