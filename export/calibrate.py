"""Calibration: choosing images fit for it, and measuring each tensor's range on them."""

from collections.abc import Iterable

import numpy as np
from onnx import TensorProto, helper

from ..datasets import Dataset, Split
from ..runtime.engines.cpu import open_session
from ..runtime.errors import InputError
from ..runtime.images import Batch, Pixels
from ..runtime.schema import InputShape
from .graph import Graph

CALIBRATION_IMAGES = 512
MIN_IMAGES = 16

Ranges = dict[str, tuple[float, float]]
"""The lowest and highest value of each named tensor, widened to include zero."""

# An image that was scaled to [0, 1] and then stored as bytes spans one grey level, or none.
_BLANK_SPAN = 1
_BATCH = 16
_BATCH_PIXELS = 2 * 224 * 224


def calibration_split(dataset: Dataset) -> Split:
    return dataset.train[dataset.train.order(0)[:CALIBRATION_IMAGES]]


def calibration_images(dataset: Dataset, shape: InputShape) -> Pixels:
    """A seeded sample of the training split. Refuses one that would silently ruin the INT8 model."""
    pixels = calibration_split(dataset).pixels(shape)
    blank = np.ptp(pixels, axis=(1, 2)).max(axis=1) <= _BLANK_SPAN
    if blank.mean() > 0.5:
        raise InputError(
            f"cannot calibrate on {dataset.name}: {blank.sum()} of {len(pixels)} images are blank "
            f"(or were scaled to [0, 1] before being stored as 0-255 bytes)"
        )
    distinct = len({image.tobytes() for image in pixels[~blank]})
    if distinct < MIN_IMAGES:
        raise InputError(
            f"cannot calibrate on {dataset.name}: it takes at least {MIN_IMAGES} different training images, "
            f"and there {'is only one' if distinct == 1 else f'are only {distinct}'}"
        )
    return pixels


def measure_ranges(graph: Graph, names: Iterable[str], images: Batch) -> Ranges:
    """Each Euler step has tensors of its own, so the growing state gets a range for each step."""
    names = list(dict.fromkeys(names))
    if not names:
        return {}
    model = graph.to_onnx()
    taps = []
    for name in names:
        source = "logits" if name == graph.output else name
        for op in ("ReduceMin", "ReduceMax"):
            taps.append(f"{name}/{op}")
            model.graph.node.append(helper.make_node(op, [source], taps[-1:], keepdims=0))
            model.graph.output.append(helper.make_tensor_value_info(taps[-1], TensorProto.FLOAT, []))
    session = open_session(model.SerializeToString())
    size = graph.batch or max(1, min(_BATCH, _BATCH_PIXELS // (graph.input.height * graph.input.width)))
    batches = (np.resize(images[i : i + size], (size, *graph.input.chw)) for i in range(0, len(images), size))
    found = [session.run(taps, {"images": batch}) for batch in batches]
    low, high = np.min(found, axis=0, initial=0)[0::2], np.max(found, axis=0, initial=0)[1::2]
    return {name: (float(a), float(b)) for name, a, b in zip(names, low, high, strict=True)}
