"""Questions about a graph: what a value holds, and what leads to it or follows from it."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return the value's numbers, or None if it is not an initializer."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def operator(node: ir.Node) -> str:
    """Return the node's operator, with its domain in front unless that is the standard domain."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """Return the node that computes `value` if that node has one of the `operators`, or else None."""
    node = None if value is None else value.producer()
    return node if node is not None and operator(node) in operators else None


def operands(node: ir.Node) -> list[ir.Value]:
    """Return every value that the node reads, in its branches too."""
    branches = [attribute.as_graph() for attribute in node.attributes.values() if attribute.type.name == "GRAPH"]
    inner = (value for branch in branches for each in branch for value in operands(each))
    return [*(value for value in node.inputs if value is not None), *inner]


def upstream(nodes: Iterable[ir.Node], *wanted: ir.Value | None, known: Container[ir.Value] = ()) -> list[ir.Node]:
    """Return those of the sorted `nodes` that are needed to compute `wanted` from the `known` values."""
    needed, found = set(wanted), []
    for node in reversed(list(nodes)):
        if any(value in needed and value not in known for value in node.outputs):
            needed.update(operands(node))
            found.append(node)
    return found[::-1]


def downstream(
    nodes: Iterable[ir.Node], sources: Iterable[ir.Value], through: Callable[[ir.Node], bool] = lambda node: True
) -> set[ir.Value]:
    """Return the `sources`, and each value of the sorted `nodes` that depends on them."""
    reached = set(sources)
    for node in nodes:
        if through(node) and reached.intersection(operands(node)):
            reached.update(node.outputs)
    return reached
