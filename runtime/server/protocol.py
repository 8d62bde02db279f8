"""Inference requests and responses in the Open Inference Protocol (KServe v2), with its binary tensor extension."""

import math
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from ..engines import Logits
from ..errors import InputError, describe
from ..images import Batch, check_array
from ..schema import InputShape

__all__ = ["HEADER_LENGTH"]

HEADER_LENGTH = "inference-header-content-length"
MAX_JSON_VALUES = 1_000_000
"""Parsed JSON takes tens of times its size, so larger tensors must come in binary."""

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
_Data = Items[float] | Items[Items[float]] | Items[Items[Items[float]]] | Items[Items[Items[Items[float]]]]


class TooLargeError(InputError):
    """A request past one of the server's limits."""


class _Message(BaseModel):
    model_config = ConfigDict(strict=True)


class _Parameters(_Message):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str = ""


class _Output(_Message):
    name: str
    parameters: _Parameters = _Parameters()


class _Input(_Output):
    shape: Items[Annotated[int, Field(ge=0, le=2**32)]]
    datatype: str
    data: _Data | None = Field(default=None, union_mode="left_to_right")


class _Request(_Message):
    id: str | None = Field(None, max_length=1000)
    parameters: _Parameters = _Parameters()
    inputs: Items[_Input]
    outputs: Items[_Output] = Field(default_factory=list)


@dataclass(frozen=True)
class Inference:
    images: Batch
    id: str | None
    binary: bool
    """Whether the answer is wanted in binary."""


def parse_request(body: bytes, header_length: str | None, shape: InputShape) -> Inference:
    if header_length is not None and not (header_length.isdecimal() and len(header_length) < 12):
        raise InputError(f"{HEADER_LENGTH} must be a number of bytes")
    split = len(body) if header_length is None else int(header_length)
    header, tail = body[:split], memoryview(body)[split:]
    if header_length is not None and not split:
        return Inference(_raw_image(tail, shape), None, binary=True)
    if header.count(b",") + 4 * header.count(b"[") + 8 * header.count(b"{") > MAX_JSON_VALUES:
        raise TooLargeError(f"a JSON request holds up to {MAX_JSON_VALUES:,} values: send more as a binary tensor")
    try:
        request = _Request.model_validate_json(header)
    except ValidationError as error:
        raise InputError(f"this is not an inference request: {describe(error)}") from error
    if [tensor.name for tensor in request.inputs] != ["images"]:
        raise InputError("the model has one input, images")
    if [tensor.name for tensor in request.outputs] not in ([], ["logits"]):
        raise InputError("the model has one output, logits")
    if any(
        t.parameters.classification or t.parameters.shared_memory_region for t in (*request.inputs, *request.outputs)
    ):
        raise InputError("the classification and shared memory extensions are not supported")
    binary = next((tensor.parameters.binary_data for tensor in request.outputs), None)
    images = _images(request.inputs[0], tail, shape)
    return Inference(images, request.id, request.parameters.binary_data_output if binary is None else binary)


def format_response(
    model: str, request: Inference, logits: Logits, facts: dict[str, Any]
) -> tuple[bytes, dict[str, str]]:
    """Return the content and the headers of the response to an inference request."""
    tail = logits.astype("<f4").tobytes() if request.binary else b""
    values = {"parameters": {"binary_data_size": len(tail)}} if request.binary else {"data": logits.ravel().tolist()}
    output = {"name": "logits", "datatype": "FP32", "shape": logits.shape, **values}
    identifier = {} if request.id is None else {"id": request.id}
    header = to_json(
        {"model_name": model, "model_version": "1", **identifier, "parameters": facts, "outputs": [output]}
    )
    if request.binary:
        return header + tail, {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
    return header, {"content-type": "application/json"}


def _raw_image(body: memoryview, shape: InputShape) -> Batch:
    """A request with no JSON holds one image, as in Triton. Any more bytes could as well be a larger image."""
    if len(body) != (size := 4 * math.prod(shape.chw)):
        raise InputError(f"a request with no JSON is one FP32 image of shape {list(shape.chw)}, in {size} bytes")
    tensor = _Input(
        name="images", shape=[1, *shape.chw], datatype="FP32", parameters=_Parameters(binary_data_size=size)
    )
    return _images(tensor, body, shape)


def _images(tensor: _Input, tail: memoryview, shape: InputShape) -> Batch:
    if tensor.datatype != "FP32" or tuple(tensor.shape[1:]) != shape.chw:
        raise InputError(f"images must be FP32 in [0, 1], of shape [batch, {', '.join(map(str, shape.chw))}]")
    count, size = math.prod(tensor.shape), tensor.parameters.binary_data_size
    if (tensor.data is None) == (size is None) or len(tail) != (size or 0) or size not in (None, 4 * count):
        raise InputError(f"images must have either data, or a binary_data_size of {4 * count} and that many bytes")
    try:
        with np.errstate(over="ignore"):
            values = np.frombuffer(tail, "<f4") if tensor.data is None else np.array(tensor.data, np.float32)
    except ValueError as error:
        raise InputError("the rows of images differ in length") from error
    # Neighbouring axes may be run together. Any other nesting, such as channels last, has its values in another order.
    if values.size != count or not {*accumulate(values.shape, mul)} <= {1, *accumulate(tensor.shape, mul)}:
        raise InputError(f"images has the shape {tensor.shape}, but its data has {list(values.shape)}")
    images = np.require(values.reshape(tensor.shape), np.float32, "A")
    check_array(images.transpose(0, 2, 3, 1))
    return images
