"""Dividing channels by factors without changing what the graph computes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import Builder, Operand, constant, made_by, rewrite
from .channels import ChannelSets, channel_axis, gated, joins_channels, keeps_channels, size, trailing, width
from .layers import groups_of, has_weights, output_axis, stored_weight, weight_options
from .statistics import Floats


@dataclass(frozen=True)
class Seam:
    """A place where a factor can neither pass a node nor join its weights, and so takes a Mul."""

    value: ir.Value
    node: ir.Node

    @property
    def on_gate(self) -> bool:
        """Whether the Mul can go on a squeeze-and-excite block's gate, which is small."""
        return self.value in self.node.outputs and gated(self.node) is not None

    @property
    def size(self) -> int:
        return width(self.value) if self.on_gate else size(self.value)


class Rescaling:
    """The tensors that must carry a factor, or can at no cost, if some given ones do."""

    def __init__(self, model: ir.Model, wanted: Collection[ir.Value]) -> None:
        self._model, nodes = model, list(model.graph)
        self._through: dict[ir.Node, list[ir.Value]] = {}
        later = {value for value in wanted if width(value)}
        for node in nodes:
            if later.intersection(passing := _passing(node)):
                self._through[node] = passing
                later.add(node.outputs[0])
        carried = later.union(*self._through.values())
        for node in reversed(nodes):
            passing = _passing(node) if node.outputs[0] in carried else []
            if passing and all(value in carried or len(value.consumers()) == 1 for value in passing):
                self._through[node] = passing
                carried.update(passing)

        ties = [
            (parts, node.outputs[0])
            for node, passing in self._through.items()
            for parts in ([passing] if node.op_type == "Concat" else [[value] for value in passing])
        ]
        first: dict[object, ir.Value] = {}  # Steps that share their weights must go on doing so.
        for layer in filter(has_weights, nodes):
            for side, value in enumerate((layer.inputs[0], layer.outputs[0])):
                if value in carried and _absorbs(layer, value):
                    ties.append(([value], first.setdefault((stored_weight(layer), side), value)))
        self.sets = ChannelSets(carried, ties)

    def seams(self, value: ir.Value) -> list[Seam]:
        nodes = [node for node in (value.producer(), *value.consumers()) if node and node.op_type != "Shape"]
        passed = {node for node in nodes if node in self._through and value in (*self._through[node], *node.outputs)}
        return [Seam(value, node) for node in nodes if node not in passed and not _absorbs(node, value)]

    def apply(self, factors: Mapping[ir.Value, Floats]) -> ir.Model:
        """Divide tensors by `factors`, which covers whole families, and return the graph. Tensors keep their names."""
        originals = {node.name: node for node in self._model.graph}
        seams = {seam for value in factors for seam in self.seams(value)}

        def spread(value: ir.Value) -> Floats:
            return factors[value].reshape(-1, *[1] * trailing(value))

        def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
            old = originals[node.name]
            if not any(value in factors for value in (*old.inputs, *old.outputs)):
                return None
            inputs: list[Operand] = [
                new.add("Mul", now, spread(value)) if value and Seam(value, old) in seams else now
                for value, now in zip(old.inputs, node.inputs, strict=True)
            ]
            x, y = (
                spread(value) if value and value in factors and Seam(value, old) not in seams else None
                for value in (_activation(old), old.outputs[0])
            )
            if x is not None or y is not None:
                _absorb(new, node, inputs, x, y, passes=old in self._through)
            if (seam := Seam(old.outputs[0], old)) in seams and seam.on_gate:
                gate = 1 - old.inputs.index(gated(old))
                inputs[gate] = new.add("Mul", inputs[gate], 1 / spread(seam.value))
                return new.copy(node, *inputs)
            results = zip(old.outputs, new.copy(node, *inputs), strict=True)
            return [new.add("Mul", now, 1 / spread(v)) if Seam(v, old) in seams else now for v, now in results]

        return rewrite(self._model, rule)


def _passing(node: ir.Node) -> list[ir.Value]:
    """The inputs whose positive factors come out unchanged, if they all have the same."""
    y, varying = node.outputs[0], [value for value in node.inputs if value and constant(value) is None]
    if y.is_graph_output() or not width(y) or any(value.is_graph_input() for value in varying):
        return []
    if joins_channels(node):
        return varying if len(varying) == len(node.inputs) else []
    if keeps_channels(node):
        return varying[:1]
    if x := gated(node):
        varying = [x]
    elif node.op_type not in ("Add", "Identity", "LeakyRelu", "Relu", "Sub"):
        return []
    return varying if all((width(value), trailing(value)) == (width(y), trailing(y)) for value in varying) else []


def _activation(node: ir.Node) -> ir.Value | None:
    return next((value for value in node.inputs if constant(value) is None), None)


def _absorbs(node: ir.Node, value: ir.Value) -> bool:
    """Whether the node's constants can take in a factor on this input or output."""
    if value not in (_activation(node), node.outputs[0]):
        return False
    if has_weights(node):
        return trailing(value) == (2 if node.op_type == "Conv" else 0) and value is not node.inputs[1]
    if sum(constant(each) is None for each in node.inputs) != 1:
        return False
    if node.op_type == "LayerNormalization":
        return value is node.outputs[0] and not trailing(value) and node.attributes.get_int("axis", -1) == -1
    if node.op_type == "BatchNormalization":
        return channel_axis(value) == 1 and value not in node.inputs[1:]
    return node.op_type == "Mul" or (node.op_type == "Div" and constant(node.inputs[1]) is not None)


def _absorb(
    new: Builder, node: ir.Node, inputs: list[Operand], x: Floats | None, y: Floats | None, *, passes: bool
) -> None:
    """Changes the constants among `inputs`, for an input that is divided by `x` and an output that is by `y`."""
    arrays = {index: array for index, value in enumerate(node.inputs) if (array := constant(value)) is not None}
    x, y = (np.ones(1, np.float32) if factors is None else factors for factors in (x, y))
    if passes:
        changed = {index: array / y for index, array in arrays.items() if node.op_type in ("Add", "Sub")}
    elif node.op_type in ("Mul", "Div"):
        changed = {index: array * (x / y if node.op_type == "Mul" else y / x) for index, array in arrays.items()}
    elif node.op_type == "BatchNormalization":
        changed = {1: arrays[1] * x.ravel() / y.ravel(), 2: arrays[2] / y.ravel(), 3: arrays[3] / x.ravel()}
    else:
        changed = {index: array / y.ravel() for index, array in arrays.items() if index > 1 or not has_weights(node)}
        if has_weights(node):
            options, gather = _scaled_weights(node, x.ravel(), y.ravel()), made_by(node.inputs[1], "Gather")
            inputs[1] = new.add("Gather", options, gather.inputs[1]) if gather else options[0]
    for index, array in changed.items():
        inputs[index] = array


def _scaled_weights(layer: ir.Node, x: Floats, y: Floats) -> Floats:
    options = np.moveaxis(np.asarray(weight_options(layer)), 1 + output_axis(layer), 1)
    (outputs, inputs), groups = options.shape[1:3], groups_of(layer)
    columns = np.broadcast_to(x, groups * inputs).reshape(groups, inputs).repeat(outputs // groups, axis=0)
    scaled = options * (columns / y[:, None]).reshape(outputs, inputs, *[1] * (options.ndim - 3))
    return np.moveaxis(scaled, 1, 1 + output_axis(layer))
