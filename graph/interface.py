"""How images get into a third-party model, and which output holds its answer."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir import DataType
from torch import Tensor

from ..datasets import Split
from ..runtime.errors import InputError
from ..runtime.images import Batch
from ..runtime.schema import MAX_SIDE, InputShape
from .files import OnnxFile
from .metadata import recorded_shape, recorded_side
from .preprocessing import Layout, Preprocessing
from .twin.operators import OPERATORS
from .twin.operators.arguments import straight_through
from .walk import constant

_FLOATS = (DataType.FLOAT, DataType.FLOAT16, DataType.DOUBLE)
_INTEGERS = (DataType.UINT8, DataType.INT8, DataType.UINT16, DataType.INT16, DataType.INT32)
MOVES = ("Transpose", "Reshape", "Identity", "Flatten", "Squeeze", "Unsqueeze")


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
    offset: tuple[float, ...]
    step: tuple[float, ...]
    """For each channel, the input is `(x - offset) / step`, rounded if it is an integer."""
    bgr: bool = False
    """Whether red and blue are swapped before that."""
    alone: bool = False
    """Whether images are run one at a time, since an answer would otherwise depend on its batch mates."""

    @classmethod
    def of(cls, file: OnnxFile, given: Preprocessing, data: Split | None) -> "Interface":
        """Read it off a file and the options. `data` gives the image size where the file leaves it open."""
        inputs = file.model.graph.inputs
        if len(inputs) != 1 or (kind := (images := inputs[0]).dtype) is None or kind not in (*_FLOATS, *_INTEGERS):
            found = ", ".join(f"{value.name} ({value.type})" for value in inputs) or "none"
            raise InputError(f"{file.path} must have one input, for images, and has: {found}")
        sizes = [size if isinstance(size, int) and size > 0 else None for size in images.shape or ()]
        shape, layout, dims = _read_shape(file, sizes, given, data)
        batch = None if dims[0] < 0 else math.prod(dims) // math.prod(shape.chw)
        dtype = kind.numpy()
        offset, step = (_by_channel(given, name, default, shape) for name, default in (("mean", 0), ("std", 1)))
        if (step <= 0).any():
            raise InputError("--std must be above 0")
        if dtype.kind != "f":
            described = "mean" in given or "std" in given
            offset, step = _integer_grid(images, dtype, offset, step, described)
        if (bgr := bool(given.get("bgr"))) and shape.channels != 3:
            raise InputError(f"--bgr is for a model of colour images, and {file.path} takes grey ones")
        output = _output(file, given.get("output"))
        offset, step = tuple(offset.tolist()), tuple(step.tolist())
        return cls(str(images.name), output, shape, layout, dims, batch, dtype, offset, step, bgr)

    @cached_property
    def operators(self) -> list[tuple[str, list[NDArray[Any]], dict[str, Any]]]:
        """The ONNX operators that make its input from a bundle's, each with its constants and its attributes."""
        offset, step = (np.array(each, np.float32).reshape(1, -1, 1, 1) for each in (self.offset, self.step))
        flat = self.dims[1:] != (self.shape.chw if self.layout == "nchw" else self.shape.hwc)
        rows = [
            (self.bgr, "Gather", [np.array([2, 1, 0])], {"axis": 1}),
            (offset.any(), "Sub", [offset], {}),
            ((step != 1).any(), "Div", [step], {}),
            (self.layout == "nhwc", "Transpose", [], {"perm": (0, 2, 3, 1)}),
            (flat, "Reshape", [np.array([-1, *self.dims[1:]])], {}),
        ]
        return [(name, constants, attributes) for needed, name, constants, attributes in rows if needed]

    def undone(self, images: Batch) -> Batch:
        """Change images so that `feed` gives them to the model in [0, 1], as if it had no offset and no step."""
        offset, step = (np.array(x, np.float32)[:: -1 if self.bgr else 1, None, None] for x in (self.offset, self.step))
        return images * step + offset

    def feed(self, images: Tensor) -> Tensor:
        """Make the model's input, in float32 whatever its type, so that it can carry a gradient."""
        for name, constants, attributes in self.operators:
            placed = (torch.from_numpy(x).to(images.device if x.dtype.kind == "f" else "cpu") for x in constants)
            images = cast(Tensor, OPERATORS[name](images, *placed, **attributes))
        if self.dtype.kind == "f":
            return images
        limits = np.iinfo(self.dtype)
        return straight_through(images.round().clamp(limits.min, limits.max), images)


def _read_shape(
    file: OnnxFile, sizes: list[int | None], given: Preprocessing, data: Split | None
) -> tuple[InputShape, Layout, tuple[int, ...]]:
    unbatched = _lacks_batch_axis(sizes)
    batch, *rest = [1, *sizes] if unbatched else sizes or [None] * 4
    crop, resize = given.get("crop"), given.get("resize")
    first, last = (len(rest) == 3 and rest[axis] in (1, 3) for axis in (0, 2))
    native = data.common_shape() if data and (None in rest or not (first or last)) else None  # It decodes images.
    layout = given.get("layout") or ("nhwc" if (last and not first) or rest[1:] == [3] else "nchw")
    if first or last or rest == [None] * 3:
        channels, height, width = rest if layout == "nchw" else (rest[2], *rest[:2])
        channels = channels or (1 if native and native[2] == 1 else 3)
        side = crop or recorded_side(file.model) or resize
        height, width = (size or side or (native and native[axis]) for axis, size in enumerate((height, width)))
        if not (height and width):
            raise InputError(f"{file.path} takes images of any size: give the one it was trained on with --crop")
        dims = (batch or -1, *((channels, height, width) if layout == "nchw" else (height, width, channels)))
        dims = dims[unbatched:]
    else:
        dims = (batch or -1, *(size or 0 for size in rest))
        height, width, channels = _flat_image(file, dims, native)
    if channels not in (1, 3) or max(height, width) > MAX_SIDE:
        raise InputError(
            f"{file.path} takes {dims}: only grey and RGB images, up to {MAX_SIDE} pixels a side, can be fed"
        )
    if crop is not None and (height, width) != (crop, crop):
        raise InputError(f"--crop is {crop}, but {file.path} takes images of {width}x{height}")
    if resize is not None and not max(height, width) <= resize <= MAX_SIDE:
        raise InputError(f"--resize must be from the model's size, {max(height, width)}, to {MAX_SIDE}")
    shape, own = InputShape(channels=1 if channels == 1 else 3, height=height, width=width), recorded_shape(file.model)
    changes = {name: value for name, value in given.items() if name in ("resize", "interpolation")}
    changes |= {"reduces_jpegs": True} | ({"stretch": False} if resize else {})
    return (own if own and own.chw == shape.chw else shape).model_copy(update=changes), layout, dims


def _lacks_batch_axis(sizes: list[int | None]) -> bool:
    """Whether it takes one image with its channels first or last. Three axes may also be a batch of grey images."""
    if len(sizes) != 3 or sizes[0] == 1:
        return False
    (height, width), channels = (sizes[1:], 3) if sizes[0] == 3 else (sizes[:2], sizes[2])
    return channels in (1, 3) and (height is None) == (width is None)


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
    values = np.ravel(given.get(name, default)).astype(np.float32)
    if len(values) not in (1, shape.channels) or not np.isfinite(values).all():
        raise InputError(
            f"--{name} must be one finite number, or one for each of the model's {shape.channels} channels"
        )
    return np.resize(values, shape.channels)


def _integer_grid(
    images: ir.Value, dtype: np.dtype, mean: NDArray, std: NDArray, described: bool
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The mean and deviation may describe the integers themselves, or the real numbers that they stand for.

    The reading that best fills the integer type is the one that its quantizer had in mind.
    """
    limits = np.iinfo(dtype) if dtype.itemsize < 4 else np.iinfo(np.uint8)
    readings = [(mean, std)]
    if grid := _own_grid(images):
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


def _own_grid(value: ir.Value) -> tuple[float, float] | None:
    """The scale and zero point with which the graph itself reads its integer input."""
    for node in (node for node, index in value.uses() if index == 0):
        if node.op_type in MOVES:
            return _own_grid(node.outputs[0])
        if node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm")):
            scale, zero, *_ = *(float(x.mean()) for x in map(constant, node.inputs[1:3]) if x is not None), 0, 0
            return (scale, zero) if scale > 0 else None
    return None


def _output(file: OnnxFile, given: str | None) -> str:
    """The given one; or else the only output that can hold class scores, or the one named for them."""
    outputs = [str(v.name) for v in file.model.graph.outputs if v.dtype in (*_FLOATS, *_INTEGERS[:4])]
    found = ", ".join(f"{value.name} {value.shape or ''}".strip() for value in file.model.graph.outputs)
    if given is not None:
        if given not in outputs:
            raise InputError(f"--output is {given!r}, and {file.path} has no scores of that name; its outputs: {found}")
        return given
    if not outputs:
        raise InputError(f"{file.path} must have an output of class scores, and has: {found}")
    outputs = [name for name in outputs if "aux" not in name.lower()] or outputs  # A head that only training uses.
    for word in ("", "logit", "prob", "softmax"):
        if len(named := [name for name in outputs if word in name.lower()]) == 1:
            return named[0]
    raise InputError(f"{file.path} has more than one output: name that of the class scores with --output: {found}")
