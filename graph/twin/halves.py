"""Where an INT8 graph with FP16 scales rounds to FP16, which decides the step that a value near an edge falls on."""

from collections.abc import Sequence

import onnx_ir as ir

from ..build import Builder, rewrite, with_shapes

_HALF = ir.DataType.FLOAT16
_READ_STORED = ("Concat", "QuantizeLinear", "Reshape")


def with_stored_halves(model: ir.Model) -> ir.Model:
    """Give such a graph a Cast where ONNX Runtime stores a tensor as FP16, and no other.

    Engines compute a run of FP16 operators with more bits than its types ask for, as the twin does.
    """
    scales = (node.inputs[1] for node in model.graph if node.op_type == "QuantizeLinear")
    if not any(scale and scale.dtype == _HALF for scale in scales):
        return model
    model = with_shapes(model)
    halves = {value.name for node in model.graph for value in node.outputs if value.dtype == _HALF}

    def rule(new: Builder, node: ir.Node) -> ir.Value | Sequence[ir.Value] | None:
        if node.op_type in _READ_STORED:
            return new.copy(node, *(new.add("Cast", v, to=_HALF) if v and v.name in halves else v for v in node.inputs))
        x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
        if x is None or y.name not in halves or y.is_graph_output():
            return None
        if node.op_type == "DequantizeLinear" and x.is_initializer():
            return new.add("Cast", new.copy(node, *node.inputs)[0], to=_HALF)
        if node.op_type == "Cast" and all(reader.op_type != "Cast" for reader in y.consumers()):
            return new.add("Cast", x, to=ir.DataType.FLOAT)
        return None

    return rewrite(model, rule)
