"""Reading an ONNX file, with any external data, and writing one."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from ..runtime.errors import InputError, check_downloaded, reading
from ..runtime.external import check_self_contained, has_external_data
from ..runtime.foreign import check_not_foreign
from ..runtime.schema import Precision

MAX_BYTES = 2**31 - 1
"""Protobuf's limit for one message, which a model with its weights has to be."""

_OLDEST_OPSET = 7
_INTEGER_OPERATORS = ("Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits")
_FLATTEN = ir.passes.Sequential(
    common.InlinePass(),
    common.TopologicalSortPass(),
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
    common.RemoveInitializersFromInputsPass(),
)


def from_bytes(content: bytes) -> ir.Model:
    """Parse a graph: sorted, with its functions inlined and every constant an initializer."""
    proto = onnx.load_model_from_string(content)
    for value in (*proto.graph.output, *proto.graph.value_info):
        if value.type.sequence_type.elem_type.HasField("map_type"):  # The library cannot hold that type.
            value.ClearField("type")
    model = ir.from_proto(proto)
    if not len(model.graph) or not model.graph.outputs:
        raise ValueError("it holds no graph")
    model.ir_version = max(model.ir_version, 4)  # Before that, every initializer had to be an input too.
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    return _FLATTEN(model).model


def to_bytes(model: ir.Model) -> bytes:
    """Serialize a graph without the types of inner values, which a rewrite may outdate and every engine infers."""
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]
    return proto.SerializeToString()


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    content: bytes
    """The file's bytes, with any external data put inside. This is what an engine runs."""
    model: ir.Model

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        with reading(path, "an ONNX model"):
            check_not_foreign(path)
            check_size(path, path.stat().st_size)
            check_downloaded(path, content := path.read_bytes())
            model = from_bytes(content)
            if has_external_data(content):
                tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
                files = {path.parent / each.location for each in tensors if isinstance(each, ir.ExternalTensor)}
                if missing := sorted(file for file in files if not file.is_file()):
                    raise InputError(f"{path} keeps its weights in {missing[0]}, which is missing")
                check_size(path, len(content) + sum(file.stat().st_size for file in files))
                # This refuses a file outside the model's folder.
                model = from_bytes(content := onnx.load(path, format="protobuf").SerializeToString())
                check_self_contained(path, content)
        if (opset := model.opset_imports.get("", 0)) < _OLDEST_OPSET:
            raise InputError(f"{path} has opset {opset}, and the oldest that can be run is {_OLDEST_OPSET}")
        return cls(path, content, model)

    @property
    def precision(self) -> Precision:
        nodes = list(self.model.graph.all_nodes())
        if any(part in node.op_type for node in nodes for part in _INTEGER_OPERATORS):
            return "int8"
        types = {value.dtype for value in self.model.graph.initializers.values()}
        types |= {node.attributes.get_int("to") for node in nodes if node.op_type == "Cast"}
        return "bf16" if ir.DataType.BFLOAT16 in types else "fp16" if ir.DataType.FLOAT16 in types else "fp32"


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} takes {size / 2**30:.1f} GiB with its weights: the limit is 2")
