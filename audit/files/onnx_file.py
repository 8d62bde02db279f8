"""Reading an ONNX file, with any external data."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import TensorProto, external_data_helper, inliner

from ...runtime.errors import InputError, check_downloaded, reading
from ...runtime.foreign import check_not_foreign
from ...runtime.manifest import Precision
from ..twin.nodes import opset_of

MAX_BYTES = 2**31 - 1
"""Protobuf's limit for one message, which a model with its weights has to be."""

_OLDEST_OPSET = 7
_INTEGER_OPERATORS = ("Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits")


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    content: bytes
    """The file's bytes, with any external data put inside."""
    model: onnx.ModelProto

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        with reading(path, "an ONNX model"):
            check_not_foreign(path)
            _check_size(path, path.stat().st_size)
            content = path.read_bytes()
            check_downloaded(path, content)
            model = onnx.load_model_from_string(content)
            if not model.graph.node or not model.graph.output:
                raise ValueError("it holds no graph")
            if outside := [t for t in model.graph.initializer if external_data_helper.uses_external_data(t)]:
                files = {path.parent / external_data_helper.ExternalDataInfo(tensor).location for tensor in outside}
                if missing := sorted(file for file in files if not file.is_file()):
                    raise InputError(f"{path} keeps its weights in {missing[0]}, which is missing")
                _check_size(path, len(content) + sum(file.stat().st_size for file in files))
                external_data_helper.load_external_data_for_model(model, str(path.parent))  # Refuses other folders.
                content = model.SerializeToString()
            file = cls(path, content, inliner.inline_local_functions(model) if model.functions else model)
        if file.opset < _OLDEST_OPSET:
            raise InputError(f"{path} has opset {file.opset}, and the oldest that can be run is {_OLDEST_OPSET}")
        return file

    @property
    def opset(self) -> int:
        return opset_of(self.model)

    @property
    def precision(self) -> Precision:
        graph = self.model.graph
        if any(part in node.op_type for node in graph.node for part in _INTEGER_OPERATORS):
            return "int8"
        casts = (attribute.i for node in graph.node if node.op_type == "Cast" for attribute in node.attribute)
        types = {*(tensor.data_type for tensor in graph.initializer), *casts}
        return "fp16" if types & {TensorProto.FLOAT16, TensorProto.BFLOAT16} else "fp32"


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} takes {size / 2**30:.1f} GiB with its weights: the limit is 2")
