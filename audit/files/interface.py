"""How images get into a third-party model, and which output holds its answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from ...datasets import Split
from ...runtime.errors import InputError
from ...runtime.schema import MAX_SIDE, InputShape
from ..twin.operators.arguments import straight_through
from .onnx_file import OnnxFile

Layout = Literal["nchw", "nhwc"]

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_INTEGERS = (TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16, TensorProto.INT32)
_MOVES = ("Transpose", "Reshape", "Identity", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Preprocessing:
    """What the user says of a model. It is fed `(x - mean) / std` for `x` in [0, 1]."""

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resize: int | None = None
    crop: int | None = None
    layout: Layout | None = None


@dataclass(frozen=True)
class Interface:
    input: str
    output: str
    shape: InputShape
    layout: Layout
    """The order of the values, whether or not the input is flat."""
    dims: tuple[int, ...]
    """The input's shape. A batch of any size is -1."""
    batch: int | None
    dtype: np.dtype
    offset: NDArray[np.float32]
    step: NDArray[np.float32]
    """For each channel, the input is `(x - offset) / step`, rounded if it is an integer."""

    @classmethod
    def of(cls, file: OnnxFile, given: Preprocessing, data: Split | None) -> "Interface":
        """`data` gives the image size where the file leaves it open."""
        graph = file.model.graph
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type not in (*_FLOATS, *_INTEGERS):
            found = ", ".join(map(helper.printable_value_info, inputs)) or "none"
            raise InputError(f"{file.path} must have one input, for images, and has: {found}")
        tensor = inputs[0].type.tensor_type
        sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
        shape, layout, dims = _read_shape(file, sizes, given, data)
        batch = None if dims[0] < 0 else math.prod(dims) // math.prod(shape.chw)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        offset, step = (_by_channel(given, name, default, shape) for name, default in (("mean", 0), ("std", 1)))
        if (step <= 0).any():
            raise InputError("--std must be above 0")
        if dtype.kind != "f":
            described = given.mean is not None or given.std is not None
            offset, step = _integer_grid(graph, inputs[0].name, dtype, offset, step, described)
        return cls(inputs[0].name, _output(file), shape, layout, dims, batch, dtype, offset, step)

    def feed(self, images: Tensor) -> Tensor:
        """The model's input, in float32 whatever its type, so that it can carry a gradient."""
        offset, step = (
            torch.from_numpy(values).to(images.device).view(-1, 1, 1) for values in (self.offset, self.step)
        )
        values = (images - offset) / step
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            values = straight_through(values.round().clamp(limits.min, limits.max), values)
        return (values.permute(0, 2, 3, 1) if self.layout == "nhwc" else values).reshape(self.dims)


def _read_shape(
    file: OnnxFile, sizes: list[int | None], given: Preprocessing, data: Split | None
) -> tuple[InputShape, Layout, tuple[int, ...]]:
    shapes = data.native_shapes() if data else set()
    native = next(iter(shapes)) if len(shapes) == 1 else None
    sizes = sizes or [None] * 4
    batch, *rest = sizes
    first, last = (len(rest) == 3 and rest[axis] in (1, 3) for axis in (0, 2))
    layout = given.layout or ("nhwc" if last and not first else "nchw")
    if first or last or rest == [None] * 3:
        channels, height, width = rest if layout == "nchw" else (rest[2], *rest[:2])
        channels = channels or (1 if native and native[2] == 1 else 3)
        side = given.crop or given.resize
        height, width = (size or side or (native and native[axis]) for axis, size in enumerate((height, width)))
        if not (height and width):
            raise InputError(f"{file.path} takes images of any size: give the one it was trained on with --crop")
        dims = (batch or -1, *((channels, height, width) if layout == "nchw" else (height, width, channels)))
    else:
        dims = (batch or -1, *(size or 0 for size in rest))
        height, width, channels = _flat_image(file, dims, native)
    if channels not in (1, 3) or max(height, width) > MAX_SIDE:
        raise InputError(
            f"{file.path} takes {dims}: only grey and RGB images, up to {MAX_SIDE} pixels a side, can be fed"
        )
    if given.crop is not None and (height, width) != (given.crop, given.crop):
        raise InputError(f"--crop is {given.crop}, but {file.path} takes images of {width}x{height}")
    if given.resize is not None and not max(height, width) <= given.resize <= MAX_SIDE:
        raise InputError(f"--resize must be from the model's size, {max(height, width)}, to {MAX_SIDE}")
    return InputShape(channels=1 if channels == 1 else 3, height=height, width=width, resize=given.resize), layout, dims


def _flat_image(file: OnnxFile, dims: tuple[int, ...], native: tuple[int, int, int] | None) -> tuple[int, int, int]:
    """The data's images if they have as many values, or else square ones. The first axis may not be a batch."""
    counts = [count for count in (math.prod(dims[1:]), math.prod(dims)) if count > 1]
    if native and math.prod(native) in counts:
        return native
    if len(dims) == 3 and min(dims[1:]) > 3:
        return dims[1], dims[2], 3 if dims[0] == 3 else 1
    for count in counts:
        for channels in (1, 3):
            if channels * (side := math.isqrt(count // channels)) ** 2 == count:
                return side, side, channels
    raise InputError(f"{file.path} has an input of shape {dims}, which does not fit a grey or an RGB image")


def _by_channel(given: Preprocessing, name: str, default: float, shape: InputShape) -> NDArray[np.float32]:
    values = np.ravel(default if getattr(given, name) is None else getattr(given, name)).astype(np.float32)
    if len(values) not in (1, shape.channels) or not np.isfinite(values).all():
        raise InputError(
            f"--{name} must be one finite number, or one for each of the model's {shape.channels} channels"
        )
    return np.resize(values, shape.channels)


def _integer_grid(
    graph: onnx.GraphProto, name: str, dtype: np.dtype, mean: NDArray, std: NDArray, described: bool
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The mean and deviation may describe the integers themselves, or the real numbers that they stand for.

    The reading that best fills the integer type is the one that its quantizer had in mind.
    """
    limits = np.iinfo(dtype) if dtype.itemsize < 4 else np.iinfo(np.uint8)
    readings = [(mean, std)]
    if grid := _own_grid(graph, name):
        scale, zero = grid
        readings.insert(0, (mean - zero * scale * std, scale * std))
    if not described:
        step = np.full_like(std, 1 / (limits.max - limits.min))
        readings.append((-limits.min * step, step))

    def overlap(reading: tuple[NDArray, NDArray]) -> float:
        low, high = (-reading[0] / reading[1]).min(), ((1 - reading[0]) / reading[1]).max()
        shared = min(high, limits.max) - max(low, limits.min)
        return min(0.7, shared / (max(high, limits.max) - min(low, limits.min)))  # Of good fits, the first wins.

    offset, step = max(readings, key=overlap)
    return offset.astype(np.float32), step.astype(np.float32)


def _own_grid(graph: onnx.GraphProto, name: str) -> tuple[float, float] | None:
    """The scale and zero point with which the graph itself reads its integer input."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.input[:1] == [name] and node.op_type in _MOVES:
            name = node.output[0]
        elif node.input[:1] == [name] and node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm")):
            scale, zero, *_ = [
                *(numpy_helper.to_array(constants[n]).mean() for n in node.input[1:3] if n in constants),
                0,
                0,
            ]
            return (float(scale), float(zero)) if scale > 0 else None
    return None


def _output(file: OnnxFile) -> str:
    """The only output that can hold class scores, or else the one named for them."""
    outputs = [v.name for v in file.model.graph.output if v.type.tensor_type.elem_type in (*_FLOATS, *_INTEGERS[:4])]
    outputs = [name for name in outputs if "aux" not in name.lower()] or outputs  # A head that only training uses.
    for word in ("", "logit", "prob", "softmax"):
        if len(named := [name for name in outputs if word in name.lower()]) == 1:
            return named[0]
    found = ", ".join(value.name for value in file.model.graph.output)
    raise InputError(f"{file.path} must have one output of class scores, or just one named logits, and has: {found}")
