"""Which tensors are rounded: as few as the engine needs to run its layers on integers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from ..graph import Builder, constant, downstream, made_by, rewrite, with_shapes
from .channels import width

_T = TypeVar("_T")
_Reads = dict[ir.Node, Sequence[ir.Value | None]]
"""For each node that runs on integers, the activations that it takes so."""

_JOINS = ("Add", "AveragePool", "Concat", "MaxPool")


@dataclass(frozen=True)
class Scheme:
    """What an engine's integer kernels need of a graph."""

    signed: bool = False
    """Symmetric int8 activations, for a GPU. Otherwise they are uint8 with a zero point, for a CPU."""
    rounds_outputs: bool = False
    """Whether a convolution must write integers too, and take an int32 bias. Otherwise it fuses what follows it."""
    rounds_shortcuts: bool = False
    """Whether a residual Add is fused into its convolution only if its other input is rounded."""
    rounds_scores: bool = True
    """Whether attention multiplies its queries and keys as integers, although it applies the result in float."""
    half: bool = False
    """Whether the graph is meant for `to_fp16`, and so needs scales that FP16 holds exactly."""


@dataclass(frozen=True)
class Placement:
    scheme: Scheme
    model: ir.Model
    """Still in float. Where only some readers get a tensor rounded, they read it through an Identity."""
    layers: set[str | None]
    """The nodes whose weights are rounded."""
    fused: set[str | None]
    """The nodes that run on integers, and would not if a float operation were put beside them."""
    rounded: dict[str, str]
    """Each rounded tensor, with the tensor of the original graph whose values decide its grid."""
    sharing: list[set[str]]
    """The rounded tensors, in groups that have one grid."""
    signed: set[str]
    """Those whose grid is symmetric."""


def attention_scores(graph: ir.Graph) -> list[ir.Node]:
    """Return the MatMuls of two activations, except those that apply a Softmax's weights, which 8 bits mostly lose."""
    activations = _activations(graph)
    products = (node for node in graph if node.op_type == "MatMul" and activations.issuperset(node.inputs))
    return [node for node in products if not any(made_by(value, "Softmax") for value in node.inputs)]


def roundable(graph: ir.Graph, layers: Collection[ir.Node]) -> set[str]:
    """Name every tensor that a placement of some of `layers` may round, once norms and pools are convolutions."""
    activations = _activations(graph)
    joins = [node for node in graph if _is_join(node, activations, "BatchNormalization", *_JOINS)]
    read = {value for node in (*layers, *joins, *attention_scores(graph)) for value in node.inputs}
    written = {_after_activation(node) for node in (*layers, *joins) if node.op_type not in ("Gemm", "MatMul")}
    return {_name(value) for value in (read | written) & activations}


def place(model: ir.Model, layers: Collection[ir.Node], scheme: Scheme) -> Placement:
    """Choose the tensors to round so that `layers` run on integers under `scheme`. `model` must have its shapes."""
    graph, scores = model.graph, attention_scores(model.graph) if scheme.rounds_scores else []
    reads: _Reads = {node: node.inputs[: 2 if node in scores else 1] for node in (*layers, *scores)}
    written = _integer_region(graph, reads) if scheme.rounds_outputs else set[ir.Value]()
    reads |= _shortcuts(graph, reads) if scheme.rounds_shortcuts else {}

    def rounded_as(value: ir.Value) -> str:
        readers = (node for node in value.consumers() if node.op_type != "Shape")
        for_all = value in written or (value.producer() and all(value in reads.get(node, ()) for node in readers))
        return _name(value) if for_all else f"{value.name}/rounded"

    names = {value: rounded_as(value) for value in written.union(*reads.values()) if value}
    rounded, sharing = {name: _name(value) for value, name in names.items()}, [{name} for name in names.values()]
    for node in reversed(graph):
        x, y = node.inputs[0], _name(node.outputs[0])
        if node.op_type == "MaxPool" and y in rounded and x and x.producer() and len(x.consumers()) == 1:
            # Rounding commutes with a maximum, which is quicker to take of bytes.
            reads[node], rounded[_name(x)], names[x] = [x], rounded[y], _name(x)
        if node.op_type in ("Concat", "MaxPool") and node in reads and y in rounded:
            sharing.append({y, *(names[v] for v in node.inputs if v)})  # It then only copies bytes.

    copies = {node.name: {v.name: names[v] for v in reads[node] if v and names[v] != v.name} for node in reads}
    symmetric = () if scheme.rounds_outputs else (names[value] for node in scores for value in node.inputs if value)
    return Placement(
        scheme,
        with_shapes(rewrite(model, lambda new, node: _reading_copies(new, node, copies.get(node.name, {})))),
        layers={node.name for node in layers},
        fused={node.name for node in (*reads, *(value.producer() for value in written)) if node},
        rounded=rounded,
        sharing=merged(sharing),
        signed=set(rounded if scheme.signed else symmetric),
    )


def _name(value: ir.Value | None) -> str:
    return str(value and value.name)


def _activations(graph: ir.Graph) -> set[ir.Value]:
    """The floats that follow from the image's pixels."""
    found = downstream(graph, graph.inputs[:1], lambda node: node.op_type != "Shape")
    return {value for value in found if value.dtype in (ir.DataType.FLOAT, None)}


def _is_join(node: ir.Node, activations: set[ir.Value], *kinds: str) -> bool:
    inputs = node.inputs if node.op_type in ("Add", "Concat") else node.inputs[:1]
    return node.op_type in kinds and activations.issuperset(inputs) and all(map(width, inputs))


def _after_activation(node: ir.Node) -> ir.Value:
    """Rounding after a Relu spends no levels on the values that it cuts off."""
    y, readers = node.outputs[0], node.outputs[0].consumers()
    follows = len(readers) == 1 and readers[0].op_type in ("Relu", "Clip") and readers[0].inputs[0] is y
    plain = follows and all(constant(value) is not None for value in readers[0].inputs[1:] if value)
    return readers[0].outputs[0] if plain and node.op_type not in ("Concat", "MaxPool") else y


def _integer_region(graph: ir.Graph, reads: _Reads) -> set[ir.Value]:
    """The tensors that integer kernels write. The joins and pools that follow one are added to `reads`."""
    written, activations = set[ir.Value](), _activations(graph)
    for node in graph:
        if _is_join(node, activations, *_JOINS) and written.intersection(node.inputs):
            reads[node] = node.inputs
        if node in reads and node.op_type not in ("Gemm", "MatMul"):  # A dense layer's kernel can write floats.
            written.add(_after_activation(node))
    return written - {*graph.outputs}


def _shortcuts(graph: ir.Graph, reads: _Reads) -> _Reads:
    """The other input of each Add that follows an integer convolution. Of two, the later one takes in the Add."""
    activations, order, found = _activations(graph), {node: index for index, node in enumerate(graph)}, {}
    for node in (node for node in graph if _is_join(node, activations, "Add")):
        convs = [conv for v in node.inputs if v and len(v.uses()) == 1 and (conv := made_by(v, "Conv")) in reads]
        if last := max(filter(None, convs), key=order.__getitem__, default=None):
            found[node] = [value for value in node.inputs if value is not last.outputs[0]]
    return found


def _reading_copies(new: Builder, node: ir.Node, names: dict[str | None, str]) -> Sequence[ir.Value] | None:
    copies = {value: new.add("Identity", value) for value in node.inputs if value and value.name in names}
    for value, copy in copies.items():
        copy.name = names[value.name]
    return new.copy(node, *(value and copies.get(value, value) for value in node.inputs)) if copies else None


def merged(groups: Sequence[set[_T]]) -> list[set[_T]]:
    """Join the groups that have a member in common."""
    of: dict[_T, set[_T]] = {}
    for group in groups:
        joined = group.union(*(of.get(member, ()) for member in group))
        of |= dict.fromkeys(joined, joined)
    return list({id(group): group for group in of.values()}.values())
