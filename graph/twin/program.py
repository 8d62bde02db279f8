"""A runner that executes an ONNX graph in torch, node by node."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial

import onnx_ir as ir
import torch
from torch import Tensor

from ...runtime.errors import InputError, describe
from ..build import Builder, rewrite
from ..walk import attributes, constant, downstream, made_by, operands, operator, upstream
from .grid import on_a_grid
from .halves import with_stored_halves
from .operators import OPERATORS, Operator
from .operators.arguments import as_tensor
from .operators.quantized import round_trip
from .relax import scores_behind

Adjust = Callable[[ir.Node, Sequence[Tensor | None], Sequence[Tensor]], Tensor]
"""From a node, its inputs and its results, to what stands in for the first of them."""

_Values = dict[ir.Value, Tensor]

_FUNCTIONS: dict[str, Operator] = OPERATORS | {
    "Lookup": lambda x, table: OPERATORS["Gather"](table, x.detach().long()),
    "RoundTrip": round_trip,
}
_signature = cache(inspect.signature)


class UnsupportedError(InputError):
    """The error for a graph that the twin cannot follow."""


class Program:
    """A graph with its constants worked out. The initializers named in `varying` are given at each run instead."""

    def __init__(self, model: ir.Model, name: str, device: torch.device, varying: Collection[str] = ()) -> None:
        self._name, self._device, self._opset = name, device, model.opset_imports[""]
        model = rewrite(with_stored_halves(model), partial(_join, varying))
        graph, nodes = model.graph, list(model.graph.all_nodes())
        self._functions = {node: self._bound(node) for node in nodes if operator(node) != "If"}
        self._inputs = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
        pixels = downstream(nodes, graph.inputs[:1], lambda node: node.op_type not in ("Shape", "Size"))
        # No gradient leads to the side that did not run, and one image would choose the side for its whole batch.
        if branch := next((node for node in nodes if node.op_type == "If" and node.inputs[0] in pixels), None):
            raise self._unsupported("an If that depends on the image", branch)

        fixed = (value for each in model.graphs() for value in each.initializers.values() if value.name not in varying)
        try:
            self._constants = {value: as_tensor(value.const_value) for value in fixed}
        except NotImplementedError as error:
            raise UnsupportedError(f"cannot take gradients through {name}: it has {error}") from error
        for value in self._constants:
            value.const_value = None  # The nodes would otherwise keep a second copy of the weights alive.
        for node in self._functions:
            if all(value in self._constants for value in operands(node)):
                self._apply(node, self._constants)
        self.output, self.scores = graph.outputs[0], scores_behind(graph.outputs[0], self._constants)
        self._plans = {wanted: upstream(graph, wanted, known=self._constants) for wanted in (self.output, self.scores)}
        self._last_readers = {value: node for node in self._plans[self.output] for value in operands(node)}
        self._constants = {key: self._placed(x) for key, x in self._constants.items() if key in self._last_readers}
        # A convolution's output follows its kernel's layout. A norm over groups would have it copied back each time.
        if not any(node.op_type in ("InstanceNormalization", "GroupNormalization") for node in nodes):
            kernels = {node.inputs[1] for node in nodes if node.op_type == "Conv"}
            self._constants |= {key: _channels_last(x) for key, x in self._constants.items() if key in kernels}

        rounding = [node for node in nodes if node.outputs[0] in pixels]
        self.rounds = any(on_a_grid(node) or node.op_type in ("Lookup", "Sign") for node in rounding)
        after = downstream(graph, [self.scores]) - {self.scores}
        self.has_grid = any(on_a_grid(node) and node.outputs[0] not in after for node in rounding)

    def run(self, inputs: Mapping[str, Tensor], wanted: ir.Value, adjust: Adjust | None = None) -> Tensor:
        """Run the graph on `inputs`, and return the value of `wanted`, which is `output` or `scores`."""
        values = self._given(inputs)
        for node in self._plans[wanted]:
            self._apply(node, values, adjust)
            for value in node.inputs:
                if value is not None and self._last_readers[value] is node:
                    values.pop(value, None)
        return values[wanted]

    def tail(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the scores for `inputs`, and a function that runs the rest of the graph on scores of that shape."""
        values = self._all(self._plans[self.output], self._given(inputs))
        rest = upstream(self._plans[self.output], self.output, known={self.scores})
        return values[self.scores], lambda scores: self._all(rest, values | {self.scores: scores})[self.output]

    def _given(self, inputs: Mapping[str, Tensor]) -> _Values:
        return self._constants | {self._inputs[name]: x for name, x in inputs.items() if name in self._inputs}

    def _all(self, nodes: Iterable[ir.Node], values: _Values, adjust: Adjust | None = None) -> _Values:
        for node in nodes:
            self._apply(node, values, adjust)
        return values

    def _apply(self, node: ir.Node, values: _Values, adjust: Adjust | None = None) -> None:
        inputs = [None if value is None else values[value] for value in node.inputs]
        if node not in self._functions:
            branch = node.attributes["then_branch" if inputs[0] else "else_branch"].as_graph()
            inner = self._all((each for each in branch if each.outputs[0] not in values), dict(values), adjust)
            values.update(zip(node.outputs, (inner[value] for value in branch.outputs), strict=True))
            return
        if self._device.type != "cpu" and any(x is not None and x.device.type != "cpu" for x in inputs):
            inputs = [None if x is None else self._placed(x) for x in inputs]
        try:
            result = self._functions[node](*inputs)
        except (RuntimeError, LookupError, TypeError) as error:
            raise self._unsupported(f"a form of {node.op_type} ({describe(error)})", node) from error
        result = (result,) if isinstance(result, Tensor) else result
        if adjust:
            result = (adjust(node, inputs, result), *result[1:])
        values.update(zip(node.outputs, result, strict=False))

    def _placed(self, value: Tensor) -> Tensor:
        """Shapes and single numbers stay on the CPU, where reading them does not stall a GPU."""
        return value if value.ndim == 0 or value.dtype == torch.int64 else value.to(self._device)

    def _bound(self, node: ir.Node) -> Operator:
        """Its function, given its attributes and whatever else that function asks to know."""
        if (function := _FUNCTIONS.get(operator(node))) is None:
            raise self._unsupported(operator(node), node)
        if node.op_type not in ("DynamicQuantizeLinear", "Split") and any(value.uses() for value in node.outputs[1:]):
            raise self._unsupported(f"the second output of {node.op_type}", node)
        last, signature = node.inputs[-1], _signature(function)
        context = {"opset": self._opset, "outputs": len(node.outputs), "last_type": last and last.dtype}
        given = {key: value for key, value in context.items() if key in signature.parameters} | attributes(node)
        try:
            signature.bind(*node.inputs, **given)
        except TypeError as error:
            raise self._unsupported(f"a form of {node.op_type} ({error})", node) from error
        return partial(function, **given)

    def _unsupported(self, what: str, node: ir.Node) -> UnsupportedError:
        return UnsupportedError(f"cannot take gradients through {self._name}: it uses {what} in the node {node.name}")


def _channels_last(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last).copy_(x) if x.ndim == 4 else x


def _join(varying: Collection[str], new: Builder, node: ir.Node) -> ir.Value | None:
    """Two pairs of nodes as one: rounding to a fixed grid, for speed, and reading a table, to let it leak gradient."""
    if node.op_type == "DequantizeLinear" and (source := made_by(node.inputs[0], "QuantizeLinear")):
        ours, theirs = ([constant(v) for v in n.inputs[1:] if v and v.name not in varying] for n in (node, source))
        single = [x for x in (*ours, *theirs) if x is not None and x.ndim == 0 and x.dtype.kind in "fiu"]
        if len(single) == 4 and ours == theirs:
            return new.add("RoundTrip", *source.inputs)
    elif node.op_type == "Gather" and (cast := made_by(node.inputs[1], "Cast")):
        table, whole = constant(node.inputs[0]), cast.attributes.get_int("to") == ir.DataType.INT64
        if whole and table is not None and table.ndim == 1 and table.dtype.kind == "f":
            return new.add("Lookup", cast.inputs[0], node.inputs[0])
    return None
