"""Floats of 16 bits, written into the graph itself, since TensorRT 11 has no flag for them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graph import Builder, Operand, constant, fold_batch_norms, made_by, pool_first, rewrite, with_shapes
from .layers import has_weights
from .placement import merged
from .samples import Samples, largest_values
from .statistics import Floats

# Left out are those that sum many values or their squares, such as norms and global pools: a CPU hides their
# overflow by computing in FP32, and a GPU does not.
_HALVED = {
    *("Add", "AveragePool", "Clip", "Concat", "Conv", "Div", "Erf", "Expand", "Flatten", "Gather", "Gelu", "Gemm"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "MatMul", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Sigmoid"),
    *("Slice", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze"),
}
_QDQ = ("QuantizeLinear", "DequantizeLinear")
# An eighth of FP16's largest number: room for images unlike those measured.
_SAFE_MAGNITUDE = 8192
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
# TensorRT multiplies a dense layer's two scales in FP16. Below this, the product has fewer bits than the weights.
_SMALLEST_PRODUCT = _SMALLEST_NORMAL / 8


def to_fp16(model: ir.Model, samples: Samples) -> ir.Model:
    """Run in FP16 whatever stays well inside its range on `samples`. The graph's input and output stay FP32.

    No scale of an INT8 graph changes: a layer whose scales FP16 does not hold exactly stays FP32.
    """
    graph = (model := with_shapes(fold_batch_norms(model))).graph
    values = ir.convenience.create_value_mapping(graph)
    floats = {name: constant(value) for name, value in values.items() if value.dtype == ir.DataType.FLOAT}
    varying = [name for name, array in floats.items() if array is None]
    peaks: dict[str | None, float] = {**largest_values(model, samples, varying)}
    peaks |= {name: np.abs(array).max(initial=0) for name, array in floats.items() if array is not None}
    # The final layer and what follows it, so that two close logits do not become a tie.
    start = max((i for i, node in enumerate(graph) if node.op_type in ("Conv", "Gemm", "MatMul")), default=0)
    last, halves = {node.name for node in list(graph)[start:]}, set[ir.Value]()

    def fits(node: ir.Node) -> bool:
        floating = node.op_type in _QDQ or (node.op_type in _HALVED and node.outputs[0].name in peaks)
        sizes = [peaks[value.name] for value in (*node.inputs, node.outputs[0]) if value and value.name in peaks]
        if node.op_type in ("Conv", "Gemm") and made_by(node.inputs[1], "DequantizeLinear"):
            # Its bias may be only a tiny correction to its rounding, and so is judged with its output.
            sizes[2:] = [max(sizes[2:], default=0)]
        in_range = all(size == 0 or _SMALLEST_NORMAL < size < _SAFE_MAGNITUDE for size in sizes)
        return floating and in_range and node.name not in last and _scales_fit(node)

    halved = {node.name for group in _of_one_type(graph) if all(map(fits, group)) for node in group}

    def cast(new: Builder, value: ir.Value | None, half: bool) -> Operand:
        if value is None or value.name not in peaks or (value in halves) == half:
            return value
        if (array := constant(value)) is not None:
            return array.astype(np.float16)
        return new.add("Cast", value, to=ir.DataType.FLOAT16 if half else ir.DataType.FLOAT)

    def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        if node.op_type == "Shape":
            return None
        half = node.name in halved
        outputs = new.copy(node, *(cast(new, value, half) for value in node.inputs))
        halves.update(outputs if half else ())
        return outputs

    return rewrite(model, rule)


def half_scales(scales: Floats | np.float32) -> Floats:
    """Round each scale to the nearest FP16 number, but leave any that is too small or too large for FP16."""
    nearest = np.clip(scales, _SMALLEST_NORMAL, _SAFE_MAGNITUDE)
    return np.where(nearest == scales, nearest.astype(np.float16), scales).astype(np.float32)


def _scales_fit(node: ir.Node) -> bool:
    """Whether FP16 holds the scales of a Q/DQ node, or the products of those that an INT8 dense layer reads."""
    if node.op_type in _QDQ:
        scales = np.asarray(constant(node.inputs[1]))
        return np.array_equal(scales, scales.clip(_SMALLEST_NORMAL, _SAFE_MAGNITUDE).astype(np.float16))
    sources = [source for value in node.inputs[:2] if (source := made_by(value, "DequantizeLinear"))]
    if node.op_type not in ("Gemm", "MatMul") or len(sources) < 2:
        return True
    first, second = (np.asarray(constant(source.inputs[1])).min() for source in sources)
    return first * second >= _SMALLEST_PRODUCT


def _of_one_type(graph: ir.Graph) -> list[set[ir.Node]]:
    """All nodes, in groups that no Cast may divide: an INT8 layer, its Q/DQ nodes, and the Relu that it takes in."""
    groups = [{node} for node in graph]
    for node in (node for node in graph if node.op_type in _QDQ):
        readers = [reader for reader in node.outputs[0].consumers() if reader.op_type != "Shape"]
        after = (each for reader in readers for each in reader.outputs[0].consumers())
        groups.append({node, *readers, *(each for each in after if each.op_type in ("Relu", "Clip"))})
        if (picker := made_by(node.inputs[0], "Gather")) and constant(picker.inputs[0]) is not None:
            groups.append({node, picker})
    return merged(groups)


def to_bf16(model: ir.Model) -> ir.Model:
    """Store the layers' weights as bf16, whose range is that of FP32. The engine is what rounds the activations."""

    def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        if not has_weights(node) or (weight := constant(node.inputs[1])) is None:
            return None
        stored = new.add("Cast", weight.astype(ir.DataType.BFLOAT16.numpy()), to=ir.DataType.FLOAT)
        return new.copy(node, node.inputs[0], stored, *node.inputs[2:])

    return rewrite(pool_first(model), rule)
