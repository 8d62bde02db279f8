"""A small ONNX graph builder, and the one way in which graphs are rewritten."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.manifest import Paths
from ..runtime.schema import InputShape

# The newest operator set that TensorRT 10.3 (JetPack 6) reads in full.
OPSET = 19

# Attributes for the rewrites' own use, which are not written.
OUTPUTS = "_outputs"
"""How many outputs a node has, where that is more than one."""

CHOOSE = "Choose"
"""Takes a condition, the value that both sides start from, and the two sides. Only the chosen one is computed."""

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
    """A classifier from `images` (and `path`, if it has `paths`) to `output`."""

    input: InputShape
    classes: int
    paths: Paths | None = None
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
        new = Graph(self.input, self.classes, self.paths, self.batch, self.opset)
        values: dict[str, Operand] = {"": "", "images": "images", "path": "path", **self.constants}
        for node in self.nodes:
            inputs = [values[name] for name in node.inputs]
            first = rule(new, node, inputs) or new.add(node.op, *inputs, **node.attributes)
            values.update({name: output_name(first, index) for index, name in enumerate(node.outputs)})
        new.output = str(values[self.output])
        return new

    def pruned(self) -> "Graph":
        """A copy without the nodes that the output does not need."""
        needed, kept = {self.output}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=kept[::-1]).rewrite(lambda *_: None)


Rule = Callable[[Graph, Node, list[Operand]], str | None]
"""Given the graph being built, a node of the old one, and that node's inputs in the new one."""
