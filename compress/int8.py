"""INT8, step by step: measure, place the roundings, equalise, choose the grids, round the weights, and write."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ..graph import constant, fold_batch_norms, pool_first, pools_as_convs, with_shapes
from ..runtime.manifest import Tuning
from .equalise import equalise
from .half import half_scales
from .layers import input_name, integer_layers, layer_blocks, multiplications
from .placement import Placement, Scheme, place, roundable
from .qdq import write_qdq
from .ranges import Grid, choose_grid, rounding_error
from .rounding import IntegerWeights, round_weights
from .samples import Samples
from .statistics import Channels, Floats, Statistics, measure

_LARGEST_BIAS = 2**30


class Quantizer:
    """A maker of INT8 graphs from one float graph, for any engine, with one pass over one set of images."""

    def __init__(self, model: ir.Model, samples: Samples) -> None:
        self._model, self._samples = with_shapes(pool_first(model)), samples

    def quantize(self, scheme: Scheme, tuning: Tuning) -> ir.Model:
        placement, model, factors, tensors = self._equalised(scheme, tuning.float_blocks)
        grids: dict[str, Grid] = {}
        for names in placement.sharing:
            shared, signed = [tensors[name] for name in sorted(names)], names <= placement.signed
            scale, zero = choose_grid(shared, signed=signed, clipped=tuning.clipping != "minmax")
            grids |= dict.fromkeys(names, (np.float32(half_scales(scale)) if scheme.half else scale, zero))
        return write_qdq(model, placement, grids, self._weights(model, placement, grids, factors))

    def most_harmful(self, scheme: Scheme) -> list[int]:
        """Rank the blocks of layers by the error that rounding their inputs is likely to add for the work saved."""
        placement, _, _, tensors = self._equalised(scheme, ())
        nodes, harms = {node.name: node for node in placement.model.graph}, []
        for block in layer_blocks(self._respelled(scheme)):
            read = {input_name(nodes[layer.name]) for layer in block}
            error = sum(rounding_error(tensors[name], signed=scheme.signed) for name in read)
            harms.append(error / sum(map(multiplications, block)) ** 0.5)
        return sorted(range(len(harms)), key=lambda index: -harms[index])

    @cached_property
    def _statistics(self) -> Statistics:
        layers = [node for block in layer_blocks(self._model) for node in block]
        fixed = [layer for layer in layers if constant(layer.inputs[1]) is not None]
        return measure(self._model, self._samples, roundable(self._model.graph, layers), fixed)

    def _respelled(self, scheme: Scheme) -> ir.Model:
        """Its tensors keep their names, and so their statistics."""
        model = fold_batch_norms(self._model, as_conv=scheme.rounds_outputs)
        return with_shapes(pools_as_convs(model) if scheme.rounds_outputs else model)

    def _equalised(
        self, scheme: Scheme, float_blocks: Collection[int]
    ) -> tuple[Placement, ir.Model, dict[str, Floats], dict[str, Channels]]:
        model, measured = self._respelled(scheme), self._statistics.tensors
        layers = {layer for layer in integer_layers(model, float_blocks) if input_name(layer) in measured}
        placement = place(model, layers, scheme)
        tensors = {name: measured[source] for name, source in sorted(placement.rounded.items())}
        model, factors = equalise(placement, tensors)
        return placement, model, factors, {k: v.divided(factors[k]) if k in factors else v for k, v in tensors.items()}

    def _weights(
        self, model: ir.Model, placement: Placement, grids: Mapping[str, Grid], factors: Mapping[str, Floats]
    ) -> dict[str | None, IntegerWeights]:
        """By node. Steps that share their weights share the result."""
        sharers: dict[tuple[ir.Value | None, int], list[ir.Node]] = {}
        for node in model.graph:
            if node.name in placement.layers and constant(node.inputs[1]) is not None:
                sharers.setdefault((node.inputs[1], id(self._statistics.layers.get(node.name))), []).append(node)
        found, scheme = {}, placement.scheme
        for layers in sharers.values():
            # A channel whose weights have decayed to nothing must still fit its bias into int32.
            steps = {node: grids[input_name(node)][0] for node in layers if len(node.inputs) > 2}
            first, biases = layers[0], [abs(np.asarray(constant(n.inputs[2]))) / step for n, step in steps.items()]
            least = np.max(biases or [np.float32(0)], axis=0) / _LARGEST_BIAS
            patches, divisors = self._statistics.layers.get(first.name), factors.get(input_name(first))
            rounded = round_weights(first, patches, divisors, least, in_pairs=not scheme.signed, half=scheme.half)
            found |= dict.fromkeys((layer.name for layer in layers), rounded)
        return found
