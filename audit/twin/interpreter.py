"""Run an ONNX graph in torch, node by node."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import onnx
import torch
from torch import Tensor

from ...runtime.errors import InputError, describe
from .grid import on_a_grid
from .nodes import Node, opset_of, read_nodes
from .operators import OPERATORS, Operator
from .operators.arguments import constant
from .operators.quantized import round_trip
from .relax import scores_behind

Adjust = Callable[[Node, Sequence[Tensor | None], Sequence[Tensor]], Tensor]
"""From a node, its inputs and its results, to what stands in for the first of them."""

_FUNCTIONS: dict[str, Operator] = OPERATORS | {
    "If": lambda condition, first, second: first if condition else second,
    "Lookup": lambda x, table: OPERATORS["Gather"](table, x.detach().long()),
    "RoundTrip": round_trip,
}


class UnsupportedError(InputError):
    """The twin cannot follow this graph."""


class Program:
    """A graph with its constants worked out, and with only the nodes that one output needs."""

    def __init__(self, model: onnx.ModelProto, output: str, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        nodes = _needed_for(output, read_nodes(model.graph))
        read = {output, *(value for node in nodes for value in node.inputs)}
        nodes = [_with_context(node, opset_of(model)) for node in nodes]
        if unsupported := sorted({problem for node in nodes if (problem := _unsupported(node, read))}):
            raise UnsupportedError(f"cannot take gradients through {name}: it uses {', '.join(unsupported)}")
        if _branches_on_the_image(model, nodes):
            raise UnsupportedError(f"cannot take gradients through {name}: it uses an If that depends on the image")
        try:
            self._constants = {t.name: constant(t) for t in model.graph.initializer if t.name in read}
        except NotImplementedError as error:
            raise UnsupportedError(f"cannot take gradients through {name}: it has {error}") from error

        producers, steps = {value: node for node in nodes for value in node.outputs}, []
        for node in nodes:
            if all(value in self._constants for value in node.inputs if value):
                self._apply(replace(node, only_if=()), self._constants)
            elif self._undoes(node, source := producers.get(node.inputs[0], node)):
                steps.append(Node("RoundTrip", source.inputs, node.outputs, only_if=node.only_if))
            elif cast := self._indexes_a_table(node, producers):
                steps.append(replace(node, op="Lookup", inputs=[*cast.inputs, node.inputs[0]], attributes={}))
            else:
                steps.append(node)
        self.output, self.scores = output, scores_behind(output, producers, self._constants)
        self._plans = {wanted: _needed_for(wanted, steps) for wanted in (self.output, self.scores)}
        whole, scoring = (_fed_by_pixels(model, self._plans[wanted]) for wanted in (self.output, self.scores))
        self.rounds = any(on_a_grid(node) or node.op in ("Lookup", "Sign") for node in whole)
        self.has_grid = any(map(on_a_grid, scoring))
        read = {output, *(value for plan in self._plans.values() for node in plan for value in node.inputs)}
        self._constants = {key: self._placed(value) for key, value in self._constants.items() if key in read}

    def run(self, inputs: dict[str, Tensor], wanted: str, adjust: Adjust | None = None) -> Tensor:
        """`wanted` is `output` or `scores`."""
        values, plan = self._constants | inputs, self._plans[wanted]
        last_reader = {value: node for node in plan for value in node.inputs}
        for node in plan:
            self._apply(node, values, adjust)
            for value in node.inputs:
                if last_reader[value] is node:
                    values.pop(value, None)
        return values[wanted]

    def tail(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The scores for these inputs, and what the rest of the graph would make of other scores of that shape."""
        values, plan = self._constants | inputs, self._plans[self.output]
        for node in plan:
            self._apply(node, values)
        rest = [node for node in plan if node not in self._plans[self.scores]]

        def finish(scores: Tensor) -> Tensor:
            changed = values | {self.scores: scores}
            for node in rest:
                self._apply(node, changed)
            return changed[self.output]

        return values[self.scores], finish

    def _undoes(self, node: Node, source: Node) -> bool:
        """Whether `node` dequantizes what `source` quantized, with the same single scale and zero point."""
        if (source.op, node.op) != ("QuantizeLinear", "DequantizeLinear"):
            return False
        ours, theirs = ([self._constants.get(value) for value in n.inputs[1:]] for n in (node, source))
        pairs = zip(ours, theirs, strict=False)
        return sum(a is not None and b is not None and a.ndim == 0 and a.equal(b) for a, b in pairs) == 2

    def _indexes_a_table(self, node: Node, producers: dict[str, Node]) -> Node | None:
        """The Cast to int64 by which `node` reads a constant table, if it does. Joined, they can leak gradient."""
        table, cast = self._constants.get(node.inputs[0]), producers.get(node.inputs[-1])
        if node.op != "Gather" or table is None or table.ndim != 1 or not table.is_floating_point():
            return None
        return cast if cast and cast.op == "Cast" and cast.attributes["to"] == onnx.TensorProto.INT64 else None

    def _placed(self, value: Tensor) -> Tensor:
        """Shapes and single numbers stay on the CPU, where reading them does not stall a GPU."""
        return value if value.ndim == 0 or value.dtype == torch.int64 else value.to(self._device)

    def _apply(self, node: Node, values: dict[str, Tensor], adjust: Adjust | None = None) -> None:
        if not all(bool(values[condition]) == wanted for condition, wanted in node.only_if):
            return
        inputs = [values.get(value) if node.op == "If" else values[value] if value else None for value in node.inputs]
        if self._device.type != "cpu" and any(x is not None and x.device.type != "cpu" for x in inputs):
            inputs = [None if x is None else self._placed(x) for x in inputs]
        try:
            result = _FUNCTIONS[node.op](*inputs, **node.attributes)
        except (RuntimeError, LookupError, TypeError) as error:
            raise UnsupportedError(
                f"cannot take gradients through {self._name}: it uses a form of {node.op} ({describe(error)})"
            ) from error
        result = (result,) if isinstance(result, Tensor) else result
        if adjust:
            result = (adjust(node, inputs, result), *result[1:])
        values.update(zip(node.outputs, result, strict=False))


def _needed_for(output: str, nodes: Iterable[Node]) -> list[Node]:
    needed, kept = {output}, []
    for node in reversed(list(nodes)):
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


def _image_inputs(model: onnx.ModelProto) -> set[str]:
    return {value.name for value in model.graph.input} - {"path", *(t.name for t in model.graph.initializer)}


def _fed_by_pixels(model: onnx.ModelProto, nodes: Iterable[Node]) -> list[Node]:
    """The nodes that work on the image's values, and not just on its size."""
    varying, found = _image_inputs(model), []
    for node in nodes:
        if node.op not in ("Shape", "Size") and varying.intersection(node.inputs):
            varying.update(node.outputs)
            found.append(node)
    return found


def _branches_on_the_image(model: onnx.ModelProto, nodes: Iterable[Node]) -> bool:
    """No gradient leads to the side that did not run, and one image would choose the side for its whole batch."""
    varying = _image_inputs(model)
    for node in nodes:
        if node.op == "If" and node.inputs[0] in varying:
            return True
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
    return False


def _with_context(node: Node, opset: int) -> Node:
    """Adds what a function asks to know besides the node's attributes."""
    wanted = inspect.signature(OPERATORS[node.op]).parameters if node.op in OPERATORS else {}
    context = {key: value for key, value in {"opset": opset, "outputs": len(node.outputs)}.items() if key in wanted}
    return replace(node, attributes=context | node.attributes)


def _unsupported(node: Node, read: set[str]) -> str | None:
    if node.op not in OPERATORS:
        return None if node.op == "If" else node.op
    if node.op not in ("DynamicQuantizeLinear", "Split") and read.intersection(filter(None, node.outputs[1:])):
        return f"the second output of {node.op}"
    try:
        inspect.signature(OPERATORS[node.op]).bind(*node.inputs, **node.attributes)
    except TypeError as error:
        return f"a form of {node.op} ({error})"
    return None
