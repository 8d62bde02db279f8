"""A graph as an ONNX model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .graph import CHOOSE, Graph, Node


def to_onnx(graph: Graph, *, weights: bool = True, branches: bool = True) -> onnx.ModelProto:
    """Without `weights`, large constants are declared as inputs. Without `branches`, both sides of a choice run."""
    writer = _Writer(graph, branches)
    nodes = writer.nodes(graph.output, set(), {graph.output: "logits"})
    batch, initializers = graph.batch or "batch", []
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch, *graph.input.chw])]
    if graph.paths:
        inputs.append(helper.make_tensor_value_info("path", TensorProto.INT64, [graph.paths.steps]))
    for name, value in graph.constants.items():
        if name in writer.read and (weights or value.size < 100):
            initializers.append(numpy_helper.from_array(value, name))
        elif name in writer.read:
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            inputs.append(helper.make_tensor_value_info(name, kind, value.shape))
    output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [batch, graph.classes])
    opsets = [helper.make_opsetid("", graph.opset)]
    return helper.make_model(
        helper.make_graph(nodes, "classifier", inputs, [output], initializers),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="edgeproof",
    )


def describe(graph: Graph) -> dict[str, tuple[int, int]]:
    """The ONNX element type and the rank of each computed value. An unknown rank is 0."""
    found = onnx.shape_inference.infer_shapes(to_onnx(graph, weights=False, branches=False)).graph
    tensors = {value.name: value.type.tensor_type for value in (*found.input, *found.value_info, *found.output)}
    tensors[graph.output] = tensors["logits"]
    return {name: (tensor.elem_type, len(tensor.shape.dim)) for name, tensor in tensors.items()}


class _Writer:
    def __init__(self, graph: Graph, branches: bool) -> None:
        self.read: set[str] = set()
        self._graph, self._branches, self._scopes = graph, branches, 0

    def nodes(self, output: str, outer: set[str], names: dict[str, str], scope: str = "") -> list[onnx.NodeProto]:
        """What `output` needs, beyond the values of `outer` scopes. `names` has the written name of each value."""
        needed, own = {output}, []
        for node in reversed(self._graph.nodes):
            if needed.intersection(node.outputs) and node.output not in outer:
                needed.update(node.inputs[:2] if node.op == CHOOSE and self._branches else node.inputs)
                own.insert(0, node)
        self.read |= needed
        protos, known = [], set(outer)
        for node in own:
            for name in node.outputs:
                names.setdefault(name, scope + name)
            protos += self._write(node, known, names, scope)
            known.update(node.outputs)
        return protos

    def _write(self, node: Node, known: set[str], names: dict[str, str], scope: str) -> Iterable[onnx.NodeProto]:
        op, inputs = node.op, [names.get(name, name) for name in node.inputs]
        attributes: dict[str, Any] = {key: value for key, value in node.attributes.items() if not key.startswith("_")}
        if op == CHOOSE and self._branches:
            first, second = (self._branch(side, known, dict(names)) for side in node.inputs[2:])
            op, inputs, attributes = "If", inputs[:1], {"then_branch": first, "else_branch": second}
        elif op == CHOOSE:
            op, inputs = "Where", [inputs[0], *inputs[2:]]
        elif op == "Conv" and scope and inputs[1] in self._graph.constants:
            # ONNX Runtime's fast float kernel needs weights that the branch itself holds. It folds these into such.
            for index, name in enumerate(inputs[1:], 1):
                shape = numpy_helper.from_array(np.array(self._graph.constants[name].shape))
                inputs[index] = own = f"{scope}{node.output}/{index}"
                yield helper.make_node("Constant", [], [f"{own}/shape"], value=shape)
                yield helper.make_node("Expand", [name, f"{own}/shape"], [own])
        yield helper.make_node(op, inputs, [names[name] for name in node.outputs], scope + node.output, **attributes)

    def _branch(self, output: str, known: set[str], names: dict[str, str]) -> onnx.GraphProto:
        self._scopes += 1
        scope = f"branch{self._scopes}/"
        nodes = self.nodes(output, known, names, scope)
        return helper.make_graph(
            nodes, scope, [], [helper.make_tensor_value_info(names[output], TensorProto.FLOAT, None)]
        )
