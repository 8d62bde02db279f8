"""Anyone's graph in the one form that the twin and the other passes expect."""

import logging

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxscript import optimizer, version_converter

from ..build import OPSET, rewrite, tidy, with_shapes
from ..files import MAX_BYTES
from ..interface import Interface
from ..walk import constant, made_by
from .unfuse import unfuse

_MOST_ROUNDS = 8

# They log what they cannot do and go on, and whoever then meets the node names it. This keeps that off the terminal.
for _library in ("onnx_ir", "onnxscript"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def normalise(model: ir.Model, interface: Interface) -> ir.Model:
    """Return a copy of the graph in the form that the twin and the other passes expect.

    The copy has one output, a recent opset, standard operators, and nothing left to compute from weights and the
    image's size. The batch size is hidden, so that a shape which the graph computes from it stays right for any batch.
    """
    model = model.clone()
    (images,), graph = model.graph.inputs, model.graph
    scores = next(value for value in graph.outputs if value.name == interface.output)
    graph.outputs.clear()
    graph.outputs.append(scores)
    images.shape, scores.shape = ir.Shape(["batch", *interface.dims[1:]]), None
    model = with_shapes(tidy(model))
    if model.opset_imports[""] < OPSET:
        version_converter.convert_version(model, OPSET, fallback=True)
    model = rewrite(model, unfuse)
    for _ in range(_MOST_ROUNDS):  # Each may settle a shape that the next can read.
        optimizer.fold_constants(model, onnx_shape_inference=True, input_size_limit=MAX_BYTES, output_size_limit=2**24)
        model = with_shapes(tidy(model))
        if all(_known_sizes(node) is None for node in model.graph):
            break
        model = rewrite(model, lambda new, node: None if (x := _known_sizes(node)) is None else new.add("Identity", x))
    return model


def _known_sizes(node: ir.Node) -> NDArray[np.int64] | None:
    """What it picks from a shape, unless that is the batch size. The library folds only a shape that is known whole."""
    shape, picks = made_by(node.inputs[0], "Shape") if node.inputs else None, list(map(constant, node.inputs[1:]))
    if node.op_type not in ("Gather", "Slice") or not shape or not (x := shape.inputs[0]) or x.shape is None:
        return None
    if len(picks := [pick for pick in picks if pick is not None]) != len(node.inputs) - 1:
        return None
    sizes = np.array([size if isinstance(size, int) else -1 for size in x.shape], np.int64)
    sizes = sizes[shape.attributes.get_int("start") : shape.attributes.get_int("end")]
    sizes = sizes[picks[0] if node.op_type == "Gather" else slice(*(pick.item() for pick in (*picks[:2], *picks[3:])))]
    return sizes if (sizes >= 0).all() else None
