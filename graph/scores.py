"""A third-party file with a plain score for each class, whatever form it gives its answer in."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ..runtime.engines import Logits
from ..runtime.errors import InputError
from .build import Builder, tidy
from .files import OnnxFile, to_bytes
from .interface import MOVES
from .metadata import with_class_names
from .walk import constant, operator, upstream

_ZIP_MAP = "ai.onnx.ml.ZipMap"
_SIGMOID = "Sigmoid"
_SQUASHING = (_SIGMOID, "HardSigmoid", "QLinearSigmoid", "Softmax", "QLinearSoftmax")
_KEEPING = ("Cast", "Clip", "DequantizeLinear", "Gather", "QuantizeLinear", "Slice")
"""What is a probability before one of these is one after it."""
_LAYERS = ("Conv", "Gemm", "MatMul")


def without_maps(file: OnnxFile) -> OnnxFile:
    """Take the scores out of the map from class to score that scikit-learn's and Core ML's converters end in."""
    if not any(operator(node) == _ZIP_MAP for node in file.model.graph):
        return file
    model, unwrapped = file.model.clone(), []
    for output in model.graph.outputs:
        if (node := output.producer()) and operator(node) == _ZIP_MAP and (scores := node.inputs[0]):
            keys = node.attributes.get("classlabels_strings") or node.attributes["classlabels_int64s"]
            with_class_names(model, list(map(str, keys.value)))
            unwrapped.append((output, scores))
    return _ending_in(file, model, unwrapped) if unwrapped else file


def sigmoid_threshold(file: OnnxFile, name: str, scores: Logits) -> float | None:
    """Find the value at which an output stands for a probability of one half, if it has a sigmoid for each class.

    `scores` are its values for a few images, which tell such probabilities from logits that follow from a sigmoid.
    """
    output, scale, zero = _named(file.model, name), 1.0, 0.0
    squashing = {node.op_type for node in _squashing_after_the_layers(file.model, output)}
    if (node := behind(output, *MOVES).producer()) and node.op_type in ("QuantizeLinear", "QLinearSigmoid"):
        grid = map(constant, node.inputs[1 if node.op_type == "QuantizeLinear" else 3 :])
        scale, zero, *_ = *(float(x.mean()) for x in grid if x is not None), 0, 0
    if not squashing or not scale or any("Softmax" in each for each in squashing):
        return None
    last, real = behind(output, *MOVES, *_KEEPING).producer(), (scores - zero) * scale
    seem_so = ((real >= 0) & (real <= 1)).all() and not np.allclose(real.sum(axis=1), 1, rtol=0, atol=0.02)
    return zero + 0.5 / scale if seem_so or (last and last.op_type in _SQUASHING) else None


def with_two_scores(file: OnnxFile, name: str) -> OnnxFile:
    """Give a binary model two scores: `0, z` for a logit `z`, and `1 - p, p` for a probability `p`."""
    model = file.model.clone()
    new, output = Builder(model.graph), _named(model, name)
    number = _as_real(file, new, output)
    if (last := behind(number, *MOVES, "Cast").producer()) and last.op_type == _SIGMOID and last.inputs[0]:
        number, probability = last.inputs[0], False
    else:
        probability = _is_probability(file, model, number)
    column = new.add("Reshape", new.add("Cast", number, to=ir.DataType.FLOAT), np.array([-1, 1]))
    scores = new.add("Mul", column, np.array([[-1 if probability else 0, 1]], np.float32))
    scores = new.add("Add", scores, np.array([[1, 0]], np.float32)) if probability else scores
    return _ending_in(file, model, [(output, scores)])


def _as_real(file: OnnxFile, new: Builder, output: ir.Value) -> ir.Value:
    """The class turns on a threshold, so an integer needs the scale and zero point that it was rounded with."""
    if output.dtype is None or not output.dtype.is_integer():
        return output
    node = behind(output, *MOVES).producer()
    if not node or node.op_type != "QuantizeLinear" or constant(node.inputs[1]) is None:
        raise InputError(f"{file.path} gives one integer for each image, with no scale: export it with a float output")
    return new.add("DequantizeLinear", output, *node.inputs[1:])


def _is_probability(file: OnnxFile, model: ir.Model, number: ir.Value) -> bool:
    if (last := behind(number, *MOVES, *_KEEPING).producer()) and last.op_type in _SQUASHING:
        return True
    if odd := _squashing_after_the_layers(model, number):
        raise InputError(
            f"{file.path} gives one number for each image, which may be a logit or a probability, as it follows from "
            f"{odd[-1].op_type} (the node {odd[-1].name}): export it so that it ends in its logit or in a Sigmoid"
        )
    return False


def _squashing_after_the_layers(model: ir.Model, value: ir.Value) -> list[ir.Node]:
    layers = {output for node in model.graph if any(map(node.op_type.count, _LAYERS)) for output in node.outputs}
    return [node for node in upstream(model.graph, value, known=layers) if node.op_type in (*_SQUASHING, "Exp")]


def behind(value: ir.Value, *operators: str) -> ir.Value:
    """Follow a value back through these operators, to what it was before them."""
    while (node := value.producer()) and node.op_type in operators and node.inputs[0]:
        value = node.inputs[0]
    return value


def _named(model: ir.Model, name: str) -> ir.Value:
    return next(value for value in model.graph.outputs if value.name == name)


def _ending_in(file: OnnxFile, model: ir.Model, replaced: list[tuple[ir.Value, ir.Value]]) -> OnnxFile:
    """With only those outputs: each pair has an old one, and the floats that take over its name."""
    model.graph.outputs.clear()
    for old, scores in replaced:
        output = Builder(model.graph).add("Identity", scores)
        output.name, output.dtype, old.name = old.name, ir.DataType.FLOAT, f"{old.name}/original"
        model.graph.outputs.append(output)
    return replace(file, content=to_bytes(model := tidy(model)), model=model)
