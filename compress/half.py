"""Floats of 16 bits, written into the graph itself, since TensorRT 11 has no flag for them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graph import Builder, Operand, constant, fold_batch_norms, pool_first, rewrite, with_shapes
from .layers import has_weights
from .samples import Samples, largest_values

# Left out are those that sum many values or their squares, such as norms and global pools: a CPU hides their
# overflow by computing in FP32, and a GPU does not.
_HALVED = {
    *("Add", "AveragePool", "Clip", "Concat", "Conv", "Div", "Erf", "Expand", "Flatten", "Gather", "Gelu", "Gemm"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "MatMul", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Sigmoid"),
    *("Slice", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze"),
}
# An eighth of FP16's largest number: room for images unlike those measured.
_SAFE_MAGNITUDE = 8192
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


def to_fp16(model: ir.Model, samples: Samples) -> ir.Model:
    """Run in FP16 whatever stays well inside its range on `samples`. The graph's input and output stay FP32."""
    graph = (model := with_shapes(fold_batch_norms(model))).graph
    values = ir.convenience.create_value_mapping(graph)
    floats = {name: constant(value) for name, value in values.items() if value.dtype == ir.DataType.FLOAT}
    varying = [name for name, array in floats.items() if array is None]
    peaks: dict[str | None, float] = {**largest_values(model, samples, varying)}
    peaks |= {name: np.abs(array).max(initial=0) for name, array in floats.items() if array is not None}
    # The final layer and what follows it, so that two close logits do not become a tie.
    start = max((i for i, node in enumerate(graph) if node.op_type in ("Conv", "Gemm", "MatMul")), default=0)
    last, halves = {node.name for node in list(graph)[start:]}, set[ir.Value]()

    def cast(new: Builder, value: ir.Value | None, half: bool) -> Operand:
        if value is None or value.name not in peaks or (value in halves) == half:
            return value
        if (array := constant(value)) is not None:
            return array.astype(np.float16)
        return new.add("Cast", value, to=ir.DataType.FLOAT16 if half else ir.DataType.FLOAT)

    def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        if node.op_type == "Shape":
            return None
        sizes = [peaks[value.name] for value in (*node.inputs, node.outputs[0]) if value and value.name in peaks]
        fits = all(size == 0 or _SMALLEST_NORMAL < size < _SAFE_MAGNITUDE for size in sizes)
        half = fits and node.op_type in _HALVED and node.outputs[0].name in peaks and node.name not in last
        outputs = new.copy(node, *(cast(new, value, half) for value in node.inputs))
        halves.update(outputs if half else ())
        return outputs

    return rewrite(model, rule)


def to_bf16(model: ir.Model) -> ir.Model:
    """Store the layers' weights as bf16, whose range is that of FP32. The engine is what rounds the activations."""

    def rule(new: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        if not has_weights(node) or (weight := constant(node.inputs[1])) is None:
            return None
        stored = new.add("Cast", weight.astype(ir.DataType.BFLOAT16.numpy()), to=ir.DataType.FLOAT)
        return new.copy(node, node.inputs[0], stored, *node.inputs[2:])

    return rewrite(pool_first(model), rule)
