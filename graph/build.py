"""Adding nodes to a graph, and the one way in which graphs are rewritten."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

from ..runtime.schema import InputShape

OPSET = 19
"""The newest operator set that TensorRT 10.3 (JetPack 6) reads in full."""

Operand = ir.Value | NDArray[Any] | np.generic | None
"""A value of the graph, a new constant, or an input that is left out."""

_TIDY = ir.passes.Sequential(
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
    common.RemoveUnusedNodesPass(),
    common.DeduplicateHashedInitializersPass(),
    common.CommonSubexpressionEliminationPass(),
    common.NameFixPass(),
)


class Builder:
    """A writer of nodes, which adds them at a graph's end, or else before a given node and named after that node."""

    def __init__(self, graph: ir.Graph, before: ir.Node | None = None) -> None:
        self.graph, self._before = graph, before

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        name = self._before and f"{self._before.name}/{op}"
        return self._insert(ir.node(op, list(map(self.value, inputs)), attributes, name=name))[0]

    def copy(self, node: ir.Node, *inputs: Operand) -> Sequence[ir.Value]:
        """Add a copy of `node` under the same name, with other inputs."""
        values, count = list(map(self.value, inputs)), len(node.outputs)
        return self._insert(
            ir.Node(node.domain, node.op_type, values, node.attributes, num_outputs=count, name=node.name)
        )

    def value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        name, tensor = f"constant_{len(self.graph.initializers)}", ir.Tensor(np.asarray(operand))
        while name in self.graph.initializers:
            name += "_"
        self.graph.register_initializer(
            value := ir.val(name, const_value=tensor, dtype=tensor.dtype, shape=np.shape(operand))
        )
        return value

    def _insert(self, node: ir.Node) -> Sequence[ir.Value]:
        if self._before is None:
            self.graph.append(node)
        else:
            self._before.prepend(node)
        return node.outputs


class NewClassifier(Builder):
    """A graph in a bundle's form, from `images`, and from `path` if that has any steps, to `logits`."""

    def __init__(self, shape: InputShape, *, batch: int | None = None, path_steps: int = 0, opset: int = OPSET) -> None:
        self.shape, self._batch = shape, batch or "batch"
        self.images = ir.val("images", ir.DataType.FLOAT, [self._batch, *shape.chw])
        self.path = ir.val("path", ir.DataType.INT64, [path_steps])
        inputs = [self.images, self.path] if path_steps else [self.images]
        super().__init__(ir.Graph(inputs, [], nodes=[], opset_imports={"": opset}, name="classifier"))

    def finish(self, logits: ir.Value, classes: int) -> ir.Model:
        logits.name, logits.dtype, logits.shape = "logits", ir.DataType.FLOAT, ir.Shape([self._batch, classes])
        self.graph.outputs.append(logits)
        version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.graph.opset_imports[""])])
        return tidy(ir.Model(self.graph, ir_version=version, producer_name="edgeproof"))


Rule = Callable[[Builder, ir.Node], ir.Value | Sequence[ir.Value] | None]
"""Builds what replaces a node's outputs, or returns None to keep the node."""


def rewrite(model: ir.Model, rule: Rule) -> ir.Model:
    """Return a copy with `rule` applied to each node in turn. A replacement takes the name of what it replaces."""
    model = model.clone()
    for node in list(model.graph.all_nodes()):
        if (built := rule(Builder(model.graph, node), node)) is not None:
            for value, replacement in zip(
                node.outputs, [built] if isinstance(built, ir.Value) else built, strict=False
            ):
                if value.is_graph_output():
                    replacement.type, replacement.shape = value.type, value.shape
                replacement.name = replacement.name if replacement in node.inputs else value.name
                value.replace_all_uses_with(replacement, replace_graph_outputs=True)
    return tidy(model)


def tidy(model: ir.Model) -> ir.Model:
    """Remove, in place, whatever is unused or repeated. This is what stores an unrolled model's weights once."""
    return _TIDY(model).model


def with_shapes(model: ir.Model) -> ir.Model:
    """Return a copy in which each value has its type and shape, as far as they can be inferred."""
    model = model.clone()
    for value in (value for node in model.graph.all_nodes() for value in node.outputs if not value.is_graph_output()):
        value.type = value.shape = None
    return common.ShapeInferencePass(check_type=False, strict_mode=False)(model).model
