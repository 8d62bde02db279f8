"""A third-party graph in a bundle's form: [0, 1] NCHW images of any batch size in, logits out."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from ..audit.files import Interface, OnnxFile
from ..runtime.engines.cpu import import_onnxruntime
from ..runtime.errors import InputError, reading
from .graph import OPSET, OUTPUTS, Graph, Operand, output_name
from .lint import CONTROL_FLOW, RANDOM

_NOT_PLAIN = (*CONTROL_FLOW, *RANDOM)
_AFTER_SOFTMAX = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze")


def adopt(file: OnnxFile, interface: Interface, classes: int, *, batch: int | None) -> tuple[Graph, bool]:
    """The graph, and whether a final softmax was taken off it. `batch` None tries to free a fixed batch size."""
    with reading(file.path, "a model that can be upgraded and exported"):
        model = _simplified(file, interface)
    nodes = model.graph.node
    foreign = {f"{node.domain}.{node.op_type}" for node in nodes if node.domain not in ("", "ai.onnx")}
    if odd := sorted(foreign | {node.op_type for node in nodes if node.op_type.startswith(_NOT_PLAIN)}):
        optimized = any(name.startswith("com.microsoft") for name in foreign)
        hint = ": if ONNX Runtime optimized this file, give its original" * optimized
        raise InputError(f"{file.path} uses {', '.join(odd)}, and a bundle's graphs are plain, fixed ONNX{hint}")

    graph = Graph(interface.shape, classes, batch=batch, opset=max(OPSET, file.opset))
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values: dict[str, Operand] = {"": "", **constants, interface.input: _fed(graph, interface)}
    for node in nodes:
        inputs = [values[name] for name in node.input]
        attributes: dict[str, Any] = {a.name: v for a in node.attribute if (v := helper.get_attribute_value(a)) != []}
        if node.op_type == "Reshape" and batch is None and node.input[1] in constants:
            inputs[1] = _any_batch(constants[node.input[1]], interface.batch or 1)
            attributes.pop("allowzero", None)
        if len(node.output) > 1:
            attributes[OUTPUTS] = len(node.output)
        first = graph.add(node.op_type, *inputs, **attributes)
        values.update({name: output_name(first, index) for index, name in enumerate(node.output) if name})

    producers = {node.output: node for node in graph.nodes}
    scores = tail = str(values[interface.output])
    while tail in producers and producers[tail].op in _AFTER_SOFTMAX:
        tail = producers[tail].inputs[0]
    lost_softmax = tail in producers and producers[tail].op == "Softmax"
    graph.output = graph.add("Reshape", producers[tail].inputs[0] if lost_softmax else scores, np.array([-1, classes]))
    return graph, lost_softmax


def _fed(graph: Graph, interface: Interface) -> str:
    """The nodes that do what `Interface.feed` does. An integer input is not rounded."""
    x = "images"
    if interface.offset.any():
        x = graph.add("Sub", x, interface.offset.reshape(1, -1, 1, 1))
    if (interface.step != 1).any():
        x = graph.add("Div", x, interface.step.reshape(1, -1, 1, 1))
    if interface.layout == "nhwc":
        x = graph.add("Transpose", x, perm=(0, 2, 3, 1))
    if interface.dims[1:] == (interface.shape.chw if interface.layout == "nchw" else interface.shape.hwc):
        return x
    return graph.add("Reshape", x, np.array([-1, *interface.dims[1:]]))


def _any_batch(shape: np.ndarray, batch: int) -> np.ndarray:
    """Exporters write the traced batch size into Reshapes. This guesses which; the caller checks the result."""
    if -1 not in shape and len(shape) and shape[0] and shape[0] % batch == 0:
        return np.array([-1, *shape[1:]])
    return np.array([0, *shape[1:]]) if len(shape) and shape[0] == batch else shape


def _simplified(file: OnnxFile, interface: Interface) -> onnx.ModelProto:
    """At a recent opset, with constants worked out and BatchNorm folded into the convolution before it."""
    model = onnx.ModelProto()
    model.CopyFrom(file.model)
    for values, kept in ((model.graph.input, interface.input), (model.graph.output, interface.output)):
        for value in [value for value in values if value.name != kept]:  # Old files list weights as inputs.
            values.remove(value)
    model.ir_version = max(model.ir_version, 4)
    del model.graph.value_info[:]
    if file.opset < OPSET:
        model = version_converter.convert_version(model, OPSET)
        del model.graph.value_info[:]
    # With the batch size hidden, shapes that the graph computes from it are not folded into constants.
    tensor = model.graph.input[0].type.tensor_type
    if interface.dtype.kind != "f":
        tensor.elem_type = TensorProto.FLOAT
    if tensor.shape.dim:
        tensor.shape.dim[0].dim_param = "batch"
    model.graph.output[0].type.tensor_type.ClearField("shape")

    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder) / "simplified.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)
