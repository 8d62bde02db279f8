"""A small ONNX graph builder, and the one way in which graphs are rewritten."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from ..runtime.schema import InputShape

# The newest operator set that TensorRT 10.3 (JetPack 6) reads in full.
OPSET = 19

# Attributes for the rewrites' own use, which are not written.
OUTPUTS = "_outputs"
"""How many outputs a node has, where that is more than one."""
KEEP_FLOAT = "_keep_float"
"""Marks a product with a constant that is no layer, and is not to be quantized."""

Operand = str | NDArray[Any] | np.generic
"""The name of a value in the graph, or a constant."""


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]

    @property
    def outputs(self) -> list[str]:
        return [output_name(self.output, index) for index in range(self.attributes.get(OUTPUTS, 1))]


def output_name(first: str, index: int) -> str:
    return f"{first}.{index}" if index else first


@dataclass
class Graph:
    """A classifier from `images` (and `path`, if it has `path_steps`) to `output`."""

    input: InputShape
    classes: int
    path_steps: int | None = None
    batch: int | None = None
    """Set only for a third-party graph that has its batch size built in."""
    opset: int = OPSET
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    output: str = ""
    _known: dict[object, str] = field(default_factory=dict)

    def constant(self, value: NDArray[Any] | np.generic) -> str:
        """Equal constants share one name, which is what stores an unrolled model's weights once."""
        array = np.asarray(value)
        digest = hashlib.sha256(array.tobytes()).digest()
        name = self._known.setdefault((array.dtype.str, array.shape, digest), f"c{len(self.constants)}")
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
        new = Graph(self.input, self.classes, self.path_steps, self.batch, self.opset)
        values: dict[str, Operand] = {"": "", "images": "images", "path": "path", **self.constants}
        for node in self.nodes:
            inputs = [values[name] for name in node.inputs]
            first = rule(new, node, inputs) or new.add(node.op, *inputs, **node.attributes)
            values.update({name: output_name(first, index) for index, name in enumerate(node.outputs)})
        new.output = str(values[self.output])
        return new

    def describe(self) -> dict[str, tuple[int, int]]:
        """The ONNX element type and the rank of each computed value. An unknown rank is 0."""
        model = self.to_onnx(weights=False)
        graph = onnx.shape_inference.infer_shapes(model).graph
        tensors = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
        tensors[self.output] = tensors["logits"]
        return {name: (tensor.elem_type, len(tensor.shape.dim)) for name, tensor in tensors.items()}

    def to_onnx(self, *, weights: bool = True) -> onnx.ModelProto:
        """Without `weights`, large constants are declared as inputs."""
        needed, nodes = {self.output}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                outputs = ["logits" if name == self.output else name for name in node.outputs]
                attributes = {key: value for key, value in node.attributes.items() if not key.startswith("_")}
                nodes.append(helper.make_node(node.op, node.inputs, outputs, node.output, **attributes))
        batch, initializers = self.batch or "batch", []
        inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch, *self.input.chw])]
        if self.path_steps:
            inputs.append(helper.make_tensor_value_info("path", TensorProto.INT64, [self.path_steps]))
        for name, value in self.constants.items():
            if name in needed and (weights or value.size < 100):
                initializers.append(numpy_helper.from_array(value, name))
            elif name in needed:
                inputs.append(
                    helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
                )
        output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [batch, self.classes])
        graph = helper.make_graph(nodes[::-1], "classifier", inputs, [output], initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name="edgeproof")


Rule = Callable[[Graph, Node, list[Operand]], str | None]
"""Given the graph being built, a node of the old one, and that node's inputs in the new one."""
