"""A small ONNX graph builder, and the one way in which graphs are rewritten."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from ..runtime.schema import InputShape

# The newest operator set that TensorRT 10.3 (JetPack 6) reads in full, and the IR version that goes with it.
OPSET = 19
_IR_VERSION = 9

Operand = str | NDArray[Any] | np.generic
"""The name of a value in the graph, or a constant."""


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


@dataclass
class Graph:
    """A classifier from `images` (and `path`, if it has `path_steps`) to `output`."""

    input: InputShape
    classes: int
    path_steps: int | None = None
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    output: str = ""
    _known: dict[object, str] = field(default_factory=dict)

    def constant(self, value: NDArray[Any] | np.generic) -> str:
        """Equal constants share one name, which is what stores an unrolled model's weights once."""
        array = np.asarray(value)
        name = self._known.setdefault((array.dtype.str, array.shape, array.tobytes()), f"c{len(self.constants)}")
        self.constants.setdefault(name, array)
        return name

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Append a node, unless an equal one exists, and return the name of its output."""
        names = tuple(value if isinstance(value, str) else self.constant(value) for value in inputs)
        key = (op, names, repr(sorted(attributes.items())))
        if key not in self._known:
            self._known[key] = f"{op}_{len(self.nodes)}"
            self.nodes.append(Node(op, names, self._known[key], attributes))
        return self._known[key]

    def rewrite(self, rule: "Rule") -> "Graph":
        """A copy in which `rule` rebuilds each node, or returns None to keep it."""
        new = Graph(self.input, self.classes, self.path_steps)
        values: dict[str, Operand] = {"images": "images", "path": "path", **self.constants}
        for node in self.nodes:
            inputs = [values[name] for name in node.inputs]
            values[node.output] = rule(new, node, inputs) or new.add(node.op, *inputs, **node.attributes)
        new.output = str(values[self.output])
        return new

    def to_onnx(self) -> onnx.ModelProto:
        needed, nodes = {self.output}, []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                output = "logits" if node.output == self.output else node.output
                nodes.append(helper.make_node(node.op, node.inputs, [output], node.output, **node.attributes))
        inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", *self.input.chw])]
        if self.path_steps:
            inputs.append(helper.make_tensor_value_info("path", TensorProto.INT64, [self.path_steps]))
        graph = helper.make_graph(
            nodes[::-1],
            "classifier",
            inputs,
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", self.classes])],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in needed],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="edgeproof")


Rule = Callable[[Graph, Node, list[Operand]], str | None]
"""Given the graph being built, a node of the old one, and that node's inputs in the new one."""
