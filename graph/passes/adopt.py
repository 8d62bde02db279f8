"""A third-party graph in a bundle's form: [0, 1] NCHW images of any batch size in, logits out."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...runtime.engines import import_onnxruntime
from ...runtime.errors import InputError, reading
from ...runtime.schema import Activation
from ..build import OPSET, NewClassifier
from ..files import OnnxFile, from_bytes, to_bytes
from ..interface import Interface
from ..scores import behind
from ..walk import constant, made_by, operator
from .gates import join_hard_swish
from .normalise import normalise

RANDOM = ("Random", "Bernoulli", "Multinomial")
CONTROL_FLOW = ("If", "Loop", "Scan")

_AFTER_SOFTMAX = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze")
_TINY = np.float32(1e-12)


def adopt(
    file: OnnxFile, interface: Interface, classes: int, *, batch: int | None, probabilities: Activation | None
) -> tuple[ir.Model, Activation | None]:
    """Give a graph a bundle's input and output, and name what turns its logits back into the file's scores.

    `batch` None tries to free a fixed batch size. `probabilities` says of which kind the scores seem to be, if any.
    """
    with reading(file.path, "a model that can be upgraded and exported"):
        model = normalise(file.model, interface)
        _check_plain(file.path, model)
        model.graph.inputs[0].dtype = ir.DataType.FLOAT
        graph = _fused(model).graph
    new = NewClassifier(interface.shape, batch=batch, opset=graph.opset_imports[""])
    for name in list(graph.initializers):
        new.graph.register_initializer(graph.initializers.pop(name))
    values = {(fed := graph.inputs[0]): new.images}
    for name, constants, attributes in interface.operators:  # An integer input is not rounded.
        values[fed] = new.add(name, values[fed], *constants, **attributes)
    for node in graph:
        inputs = [values.get(value, value) if value else None for value in node.inputs]
        if node.op_type == "Reshape" and batch is None and (shape := constant(node.inputs[1])) is not None:
            inputs[1] = new.value(_any_batch(shape, interface.batch or 1))
            node.attributes.pop("allowzero", None)
        for value, copy in zip(node.outputs, new.copy(node, *inputs), strict=True):
            values[value], copy.name = copy, value.name
    graph.remove(list(graph), safe=False)

    logits, ending = _logits(new, values[graph.outputs[0]], probabilities)
    return join_hard_swish(new.finish(new.add("Reshape", logits, np.array([-1, classes])), classes)), ending


def _logits(
    new: NewClassifier, scores: ir.Value, probabilities: Activation | None
) -> tuple[ir.Value | None, Activation | None]:
    if last := made_by(behind(scores, *_AFTER_SOFTMAX), "Softmax", "Sigmoid"):
        return last.inputs[0], "softmax" if last.op_type == "Softmax" else "sigmoid"
    # Such as the mean of several softmaxes, or the sigmoids of several heads.
    logits = new.add("Log", new.add("Add", scores, _TINY)) if probabilities else scores
    if probabilities == "sigmoid":
        logits = new.add("Sub", logits, new.add("Log", new.add("Add", new.add("Sub", np.float32(1), scores), _TINY)))
    return logits, probabilities


def _check_plain(path: Path, model: ir.Model) -> None:
    for node in model.graph:
        where = f"{operator(node)} (the node {node.name})"
        if node.domain or node.op_type.startswith((*CONTROL_FLOW, *RANDOM)):
            hint = ": if ONNX Runtime optimized this file, give its original" * node.domain.startswith("com.microsoft")
            raise InputError(f"{path} uses {where}, and a bundle's graphs are plain, fixed ONNX{hint}")
        dropping = node.op_type == "Dropout" and np.any(constant((*node.inputs, None, None)[2]))
        if dropping or node.attributes.get_int("training_mode"):
            raise InputError(f"{path} has {where} in training mode: export the model again in evaluation mode")
    if (opset := model.opset_imports[""]) < OPSET:
        raise InputError(f"{path} cannot be upgraded from opset {opset}: export it again at {OPSET} or later")


def _fused(model: ir.Model) -> ir.Model:
    """By ONNX Runtime, with what any engine can run: a convolution takes in the BatchNorm, bias or Pad beside it."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(file := Path(folder) / "fused.onnx")
        onnxruntime.InferenceSession(to_bytes(model), options, providers=["CPUExecutionProvider"])
        return from_bytes(file.read_bytes())


def _any_batch(shape: np.ndarray, batch: int) -> np.ndarray:
    """Exporters write the traced batch size into Reshapes. This guesses which; the caller checks the result."""
    if -1 not in shape and len(shape) and shape[0] and shape[0] % batch == 0:
        return np.array([-1, *shape[1:]])
    return np.array([0, *shape[1:]]) if len(shape) and shape[0] == batch else shape
