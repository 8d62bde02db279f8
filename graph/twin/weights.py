"""The constants of a graph that training may change."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from ..build import tidy
from ..walk import constant, made_by
from .operators.arguments import straight_through

# The inputs at which an operator takes something learned. A divisor or a BatchNorm's statistics are not such.
_LEARNED = {
    **dict.fromkeys(("Add", "Concat", "Conv", "Gemm", "MatMul", "Mul", "PRelu"), range(1000)),
    **dict.fromkeys(("BatchNormalization", "GroupNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("DequantizeLinear", "Expand", "Gather", "QuantizeLinear"), (0,)),
    "InstanceNormalization": (1, 2),
}
_LARGEST_BIAS = 2**30
_HALF = torch.finfo(torch.float16)


class Weights(nn.Module):
    """The trainable changes to a graph's constants.

    Each parameter starts at zero, and is a change as a share of its tensor's size, so one learning rate suits all.
    Integer weights stay whole and within the range that they had. An int32 bias keeps the scale that its kernel needs.
    An FP16 constant takes only values that FP16 holds, and such a scale never becomes subnormal.
    """

    def __init__(self, model: ir.Model, device: torch.device) -> None:
        super().__init__()
        self._model = model = tidy(model.clone())
        self._first: dict[str, Tensor] = {}
        self._sizes: dict[str, float] = {}
        self._scales: set[str] = set()
        self._limits: dict[str, int] = {}
        self._halves: set[str] = set()
        for name, value in model.graph.initializers.items():
            array, uses = constant(value), value.uses()
            if array is None or array.dtype not in (np.float32, np.float16, np.int8, np.int32) or not array.size:
                continue
            if all(node.op_type.endswith("uantizeLinear") and index == 1 for node, index in uses):
                self._scales.add(name)
            elif _is_structure(array) or not all(at in _LEARNED.get(n.op_type, ()) for n, at in uses):
                continue
            elif array.dtype.kind == "i":
                if any(node.op_type != "DequantizeLinear" for node, _ in uses):
                    continue
                self._limits[name] = min(int(np.abs(array.astype(np.int64)).max()), np.iinfo(array.dtype).max)
            if array.dtype == np.float16:
                self._halves.add(name)
            self._first[name] = torch.tensor(array, dtype=torch.float32, device=device)
            self._sizes[name] = float(np.sqrt(np.mean(np.square(array, dtype=np.float32))))
        self._biases = [names for names in _integer_biases(model) if self._scales.issuperset(names[1:])]
        self.changes = nn.ParameterList(torch.zeros_like(first) for first in self._first.values())

    @property
    def names(self) -> set[str]:
        return set(self._first)

    def forward(self) -> dict[str, Tensor]:
        values = {
            name: first * change.exp() if name in self._scales else first.add(change, alpha=self._sizes[name])
            for (name, first), change in zip(self._first.items(), self.changes, strict=True)
        }
        limits = dict(self._limits)
        for bias, scale, input_scale, weight_scale in self._biases:
            values[scale] = values[input_scale] * values[weight_scale]
            if bias in limits:
                values[bias], limits[bias] = values[bias] * (self._first[scale] / values[scale]), _LARGEST_BIAS
        for name, limit in limits.items():
            values[name] = straight_through(values[name].round().clamp(-limit, limit), values[name])
        for name in self._halves:
            held = values[name].clamp(_HALF.smallest_normal if name in self._scales else _HALF.min, _HALF.max)
            values[name] = straight_through(held.half().float(), values[name])
        return values

    @torch.no_grad()
    def written_back(self) -> ir.Model:
        model = self._model.clone()
        for name, tensor in self().items():
            value = model.graph.initializers[name]
            assert value.const_value is not None
            value.const_value = ir.tensor(tensor.cpu().numpy().astype(value.const_value.dtype.numpy()))
        return model


def _is_structure(array: np.ndarray) -> bool:
    """Whether all its values but the zeros are equal: a step size, a pool's kernel, a norm's ones or its groups."""
    values = array[array != 0]
    return bool((values == values[:1]).all())


def _integer_biases(model: ir.Model) -> Iterator[tuple[str, str, str, str]]:
    """The names of each int32 bias, of its scale, and of the two scales whose product that is."""
    found = {}
    for node in model.graph.all_nodes():
        sources = [source for value in node.inputs if (source := made_by(value, "DequantizeLinear"))]
        if node.op_type in ("Conv", "Gemm") and len(sources) == 3:
            x, weight, bias = sources
            if (stored := constant(bias.inputs[0])) is not None and stored.dtype == np.int32:
                values = bias.inputs[0], bias.inputs[1], x.inputs[1], weight.inputs[1]
                found[values[0]] = tuple(str(value and value.name) for value in values)
    yield from found.values()
