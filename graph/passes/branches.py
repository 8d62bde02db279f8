"""A choice by the path as an If, so that only the chosen side is computed."""

import numpy as np
import onnx_ir as ir

from ..build import Builder, rewrite
from ..walk import constant, downstream, upstream


def as_branches(model: ir.Model) -> ir.Model:
    """Turn each Where into an If in a graph that takes a path. Done only on writing, as other passes need it flat."""
    if len(model.graph.inputs) < 2 or not any(node.op_type == "Where" for node in model.graph):
        return model

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type != "Where":
            return None
        condition, *sides = (value for value in node.inputs if value)
        first, second = ({out for each in upstream(new.graph, side) for out in each.outputs} for side in sides)
        # ONNX Runtime fuses a layer with its Q/DQ nodes only inside one graph, so each branch has its own.
        shared = first & second & downstream(new.graph, new.graph.inputs)
        outer = {value for value in shared if not (made := value.producer()) or "uantizeLinear" not in made.op_type}
        first, second = (_branch(new, upstream(new.graph, side, known=outer)) for side in sides)
        return new.add("If", condition, then_branch=first, else_branch=second)

    return rewrite(model, rule)


def _branch(main: Builder, nodes: list[ir.Node]) -> ir.Graph:
    new, copies = Builder(ir.Graph([], [], nodes=[], name="branch")), {}
    for node in nodes:
        inputs = [copies.get(value, value) for value in node.inputs]
        for index, value in enumerate(node.inputs if node.op_type == "Conv" else ()):
            # ONNX Runtime's fast float kernel needs weights that the branch itself holds. It folds these into such.
            if (weights := constant(value)) is not None:
                inputs[index] = new.add("Expand", value, main.value(np.array(weights.shape)))
        copies.update(zip(node.outputs, new.copy(node, *inputs), strict=True))
    new.graph.outputs.append(result := copies[nodes[-1].outputs[0]])
    result.dtype = ir.DataType.FLOAT
    return new.graph
