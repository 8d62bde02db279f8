"""TensorRT's rules for a graph, checked without a GPU. It accepts some of these faults, and then computes wrongly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ..audit.twin.nodes import opset_of

_FUSED = ("QLinear", "QGemm", "DynamicQuantize", "ConvInteger", "MatMulInteger")
RANDOM = ("Random", "Bernoulli", "Multinomial")
CONTROL_FLOW = ("If", "Loop", "Scan")
_TOO_NEW = {"GroupNormalization": 21, "Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23, "Swish": 24}


def lint_for_tensorrt(model: onnx.ModelProto) -> list[str]:
    """Each problem, with the node that has it."""
    graph, readers = model.graph, defaultdict(list)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        for name in node.input:
            readers[name].append(node)
    weights = set(constants)
    for node in graph.node:
        if node.op_type in ("Gather", "QuantizeLinear") and node.input[0] in weights:
            weights.add(node.output[0])

    problems = []
    for node in graph.node:
        found = list(_operator_problems(node, opset_of(model)))
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            found += _grid_problems(node, constants, node.input[0] in weights, readers[node.output[0]])
        problems += [f"the {node.op_type} node {node.name or node.output[0]} {problem}" for problem in found]
    return problems


def _operator_problems(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    if node.op_type.startswith(_FUSED):
        yield "is an integer operator, and TensorRT takes only QuantizeLinear and DequantizeLinear pairs"
    elif node.domain not in ("", "ai.onnx"):
        yield f"is from {node.domain}, not from standard ONNX"
    elif node.op_type.startswith(RANDOM):
        yield "is random, and TensorRT ignores its seed"
    elif node.op_type in CONTROL_FLOW:
        yield "is control flow, which a CUDA graph cannot capture"
    elif opset >= _TOO_NEW.get(node.op_type, opset + 1):
        yield "is newer than TensorRT 10.3: export at opset 20 or lower"


def _grid_problems(
    node: onnx.NodeProto, constants: dict[str, TensorProto], is_weight: bool, readers: Sequence[onnx.NodeProto]
) -> Iterator[str]:
    values, scale, zero = (constants.get(name) for name in [*node.input, ""][:3])
    if scale is None:
        yield "has a scale that is not a constant"
        return
    stored = zero or (values if node.op_type == "DequantizeLinear" else None)
    kind = stored.data_type if stored else _attribute(node, "output_dtype", 0) or TensorProto.UINT8
    if kind == TensorProto.INT32:
        yield "holds an int32 bias, which must stay float"
    elif zero and numpy_helper.to_array(zero).any():
        yield "is asymmetric: its zero point must be 0"
    elif kind == TensorProto.UINT8 and (stored or node.op_type == "QuantizeLinear"):
        yield "is uint8, which TensorRT would read as int8"
    scales = numpy_helper.to_array(scale)
    if not (np.isfinite(scales) & (scales > 0)).all():
        yield "has a scale that is not positive"
    if scales.size > 1 and not is_weight:
        yield "quantizes an activation per channel, which leaves its layer in float"
    for reader in readers if scales.size > 1 and is_weight else ():
        wanted = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1, "Gemm": 1 - _attribute(reader, "transB", 0)}.get(
            reader.op_type
        )
        axis = _attribute(node, "axis", 1) % (len(values.dims) if values else 4)
        if wanted not in (None, axis) and reader.input[1] == node.output[0]:
            yield f"has its scales along axis {axis}, not along the output channels, which leaves its layer in float"


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
