"""Taking out the channels that matter least for the work that they cause."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from ..graph import Builder, Operand, constant, rewrite, with_shapes
from .channels import ELEMENTWISE, ChannelSets, channel_axis, joins_channels, keeps_channels, trailing, width
from .layers import groups_of, has_weights, input_name, is_depthwise, multiplications, output_axis
from .samples import Samples, traces
from .statistics import Floats

Mask = NDArray[np.bool_]

_STEP = 16
"""Widths stay multiples of this, which is how many channels a kernel takes at once."""


class Pruner:
    """A ranking of one float graph's channels, made once. Whatever an unknown operator touches stays whole."""

    def __init__(self, model: ir.Model, samples: Samples) -> None:
        self._model, self._samples = with_shapes(model), samples
        graph = self._model.graph
        values = {v for node in graph for v in (*node.inputs, *node.outputs) if v and constant(v) is None and width(v)}
        known = {node: ties for node in graph if (ties := _ties(node)) is not None}
        self._layers = [node for node in known if has_weights(node)]
        # A grouped layer loses the same channels from each of its groups.
        grouped = [layer for layer in self._layers if groups_of(layer) > 1 and not is_depthwise(layer)]
        folds = [
            (value, groups_of(layer)) for layer in grouped for value in (layer.inputs[0], layer.outputs[0]) if value
        ]
        self._sets = sets = ChannelSets(values, [tie for ties in known.values() for tie in ties], folds)
        whole, makers = np.zeros(sets.count, bool), [[] for _ in range(sets.count)]
        for value in values:
            if value.is_graph_output() or not all(node in known for node in (value.producer(), *value.consumers())):
                whole[sets.of[value]] = True
        for index, layer in enumerate(self._layers):
            for each in np.unique(sets.of[layer.outputs[0]]):
                makers[each].append(index)
        banks: dict[tuple[int, ...], list[int]] = {}
        for each in np.flatnonzero(~whole):
            banks.setdefault(tuple(makers[each]), []).append(int(each))
        self._banks = [np.array(bank) for made_by, bank in banks.items() if made_by and len(bank) > _STEP]
        """The sets of channels that the same layers write."""

    @property
    def least_work(self) -> float:
        """The share of the multiplications that is left when all is taken out that may be."""
        kept = np.ones(self._sets.count, bool)
        for bank in self._banks:
            kept[bank[_STEP:]] = False
        return self._work(kept)

    def prune(self, work: float) -> ir.Model:
        """Return the graph cut to the share `work` of its multiplications, or the nearest. It then needs training."""
        kept, (importance, means) = np.ones(self._sets.count, bool), self._measured
        banks = [bank[np.argsort(-importance[bank], kind="stable")] for bank in self._banks]
        while (now := self._work(kept)) > work:
            offers = [
                left[(len(left) - 1) // _STEP * _STEP :] for bank in banks if len(left := bank[kept[bank]]) > _STEP
            ]
            if not offers:
                break
            savings = [now - self._work(_without(kept, offer)) for offer in offers]
            prices = [importance[offer].sum() / max(saved, 1e-12) for offer, saved in zip(offers, savings, strict=True)]
            kept = _without(kept, offers[int(np.argmin(prices))])
        return _narrowed(self._model, {value: kept[sets] for value, sets in self._sets.of.items()}, means)

    def _work(self, kept: Mask) -> float:
        (inputs, outputs), costs, narrows = self._members, self._costs, self._narrows
        left = costs * (outputs @ kept) * np.where(narrows, inputs @ kept, 1)
        return 1 - float((costs - left).sum()) / self._total

    @cached_property
    def _members(self) -> Floats:
        """`[side, layer, set]`: the share of the layer's inputs, and of its outputs, that is in the set."""
        found = np.zeros((2, len(self._layers), self._sets.count), np.float32)
        for index, layer in enumerate(self._layers):
            for side, value in enumerate((layer.inputs[0], layer.outputs[0])):
                assert value is not None
                np.add.at(found[side, index], self._sets.of[value], 1 / width(value))
        return found

    @cached_property
    def _costs(self) -> NDArray[np.int64]:
        return np.array(list(map(multiplications, self._layers)))

    @cached_property
    def _narrows(self) -> Mask:
        return np.array([not is_depthwise(layer) for layer in self._layers], bool)

    @cached_property
    def _total(self) -> int:
        return max(1, sum(map(multiplications, self._model.graph)))

    @cached_property
    def _measured(self) -> tuple[NDArray[np.float64], dict[str, Floats]]:
        """For each set, the squared change in a logit that its loss would bring; and each layer's mean input."""
        read = {input_name(layer): layer.inputs[0] for layer in self._layers if not is_depthwise(layer)}
        importance, sums, count = np.zeros(self._sets.count), dict.fromkeys(read, torch.zeros(())), 0
        for images, trace in traces(self._model, self._samples, list(read)):
            effects = np.zeros((self._sets.count, images))
            for name, value in read.items():
                assert value is not None
                x, gradient = (
                    each.movedim(channel_axis(value), 0).reshape(width(value), images, -1) for each in trace[name]
                )
                np.add.at(effects, self._sets.of[value], torch.linalg.vecdot(x, gradient).numpy())
                sums[name] = sums[name] + x.mean(dim=(1, 2))
            importance, count = importance + (effects**2).sum(axis=1), count + 1
        return importance, {name: each.numpy() / count for name, each in sums.items()}


def _without(kept: Mask, sets: NDArray[np.int64]) -> Mask:
    kept = kept.copy()
    kept[sets] = False
    return kept


def _ties(node: ir.Node) -> list[tuple[Sequence[ir.Value], ir.Value]] | None:
    """Which of its tensors must lose the same channels. None if it cannot lose any."""
    y, varying = node.outputs[0], [value for value in node.inputs if value and constant(value) is None]
    if not varying or not all(map(width, (y, *varying))) or len(node.outputs) > 1:
        return None
    if has_weights(node):
        lined_up = all(trailing(value) == (2 if node.op_type == "Conv" else 0) for value in (y, *varying))
        if not lined_up or len(varying) > 1 or len(node.inputs[1].uses() if node.inputs[1] else ()) > 1:
            return None
        return [(varying, y)] if is_depthwise(node) else []
    if joins_channels(node):
        return [(varying, y)] if len(varying) == len(node.inputs) else None
    if len(varying) == 1 and (keeps_channels(node) or node.op_type == "BatchNormalization"):
        return [(varying, y)]
    alike = all((width(value), trailing(value)) == (width(y), trailing(y)) for value in varying)
    return [([value], y) for value in varying] if node.op_type in ELEMENTWISE and alike else None


def _narrowed(model: ir.Model, kept: Mapping[ir.Value, Mask], means: Mapping[str, Floats]) -> ir.Model:
    originals = {node.name: node for node in model.graph}

    def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        old = originals[node.name]
        x, y = (kept.get(value) if value else None for value in (old.inputs[0], old.outputs[0]))
        if y is None or (y.all() and (x is None or x.all())):
            return None
        if not has_weights(old):
            return new.copy(node, *_narrowed_constants(node, y, trailing(old.outputs[0])))
        assert x is not None
        (copy,) = new.copy(node, node.inputs[0], *_narrowed_layer(old, x, y, means.get(input_name(old))))
        if is_depthwise(old) and (made := copy.producer()):
            made.attributes["group"] = ir.AttrInt64("group", int(y.sum()))
        return [copy]

    return rewrite(model, rule)


def _narrowed_layer(layer: ir.Node, x: Mask, y: Mask, mean: Floats | None) -> list[Operand]:
    """The bias takes over the mean of what each lost input gave."""
    weight, *bias = (np.asarray(constant(value)) for value in layer.inputs[1:])
    weight, groups = np.moveaxis(weight, output_axis(layer), 0), groups_of(layer)
    if mean is not None and not is_depthwise(layer):
        if layer.op_type != "MatMul" and not x.all():
            summed = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(axis=3)
            bias = [sum(bias, (summed @ (mean * ~x).reshape(groups, -1, 1)).ravel())]
        weight = weight[:, x[: weight.shape[1]]]
    return [np.moveaxis(weight[y], 0, output_axis(layer)), *(each[y] for each in bias)]


def _narrowed_constants(node: ir.Node, kept: Mask, behind: int) -> Iterator[Operand]:
    """The node's inputs, with `behind` axes after the channels."""
    behind = 0 if node.op_type == "BatchNormalization" else behind
    for value in node.inputs:
        if (array := constant(value)) is None or array.ndim <= (0 if node.op_type == "Reshape" else behind):
            yield value
        elif node.op_type == "Reshape":
            yield np.where((np.arange(len(array))[::-1] == behind) & (array > 0), kept.sum(), array)
        else:
            wide = array.dtype.kind == "f" and array.shape[-1 - behind] == len(kept)
            yield np.compress(kept, array, axis=-1 - behind) if wide else value
