"""TensorRT's rules for a graph, checked without a GPU. It accepts some of these faults, and then computes wrongly."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...graph import CONTROL_FLOW, RANDOM, constant, made_by

_FUSED = ("QLinear", "QGemm", "DynamicQuantize", "ConvInteger", "MatMulInteger")
_TOO_NEW = {"GroupNormalization": 21, "Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23, "Swish": 24}
_FP16_SCALES = 19
_SMALLEST_NORMAL = np.finfo(np.float16).smallest_normal


def lint_for_tensorrt(model: ir.Model) -> list[str]:
    """List each problem that TensorRT would have with the graph, and the node that has the problem."""
    problems, opset = [], model.opset_imports[""]
    for node in model.graph:
        found = list(_operator_problems(node, opset))
        found += _grid_problems(node, opset) if node.op_type in ("QuantizeLinear", "DequantizeLinear") else ()
        problems += [f"the {node.op_type} node {node.name} {problem}" for problem in found]
    return problems


def _operator_problems(node: ir.Node, opset: int) -> Iterator[str]:
    if node.op_type.startswith(_FUSED):
        yield "is an integer operator, and TensorRT takes only QuantizeLinear and DequantizeLinear pairs"
    elif node.domain:
        yield f"is from {node.domain}, not from standard ONNX"
    elif node.op_type.startswith(RANDOM):
        yield "is random, and TensorRT ignores its seed"
    elif node.op_type in CONTROL_FLOW:
        yield "is control flow, which a CUDA graph cannot capture"
    elif opset >= _TOO_NEW.get(node.op_type, opset + 1):
        yield "is newer than TensorRT 10.3: export at opset 20 or lower"


def _grid_problems(node: ir.Node, opset: int) -> Iterator[str]:
    values, scales, zero = map(constant, [*node.inputs, None][:3])
    if scales is None:
        yield "has a scale that is not a constant"
        return
    stored = values if zero is None and node.op_type == "DequantizeLinear" else zero
    unsigned = node.op_type == "QuantizeLinear" and node.attributes.get_int("output_dtype") in (
        None,
        0,
        ir.DataType.UINT8,
    )
    if stored is not None and stored.dtype == np.int32:
        yield "holds an int32 bias, which must stay float"
    elif zero is not None and zero.any():
        yield "is asymmetric: its zero point must be 0"
    elif unsigned if stored is None else stored.dtype == np.uint8:
        yield "is uint8, which TensorRT would read as int8"
    if not (np.isfinite(scales) & (scales > 0)).all():
        yield "has a scale that is not positive"
    elif scales.dtype == np.float16 and opset < _FP16_SCALES:
        yield f"has an FP16 scale, which needs opset {_FP16_SCALES}"
    elif scales.dtype == np.float16 and scales.min() < _SMALLEST_NORMAL and not _is_weight(node.inputs[0]):
        yield "rounds an activation with a scale that is too small for FP16: keep it FP32"
    if scales.size > 1 and not _is_weight(node.inputs[0]):
        yield "quantizes an activation per channel, which leaves its layer in float"
    elif scales.size > 1:
        axis = node.attributes.get_int("axis", 1) % (4 if values is None else values.ndim)
        for reader, index in node.outputs[0].uses():
            wanted = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1, "Gemm": 1 - reader.attributes.get_int("transB", 0)}
            if index == 1 and wanted.get(reader.op_type, axis) != axis:
                yield f"has its scales along axis {axis}, not the output channels, which leaves its layer in float"


def _is_weight(value: ir.Value | None) -> bool:
    source = made_by(value, "Gather", "QuantizeLinear")
    return _is_weight(source.inputs[0]) if source else constant(value) is not None
