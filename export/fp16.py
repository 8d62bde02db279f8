"""FP16 written into the graph itself, since TensorRT 11 has no flag for it."""

import numpy as np
from onnx import TensorProto

from ..runtime.images import Batch
from .calibrate import measure_ranges
from .graph import Graph, Node, Operand

# These sum many values or their squares. A CPU hides the overflow by computing in FP32, and a GPU does not.
_ALWAYS_FP32 = ("InstanceNormalization", "GlobalAveragePool")
# An eighth of FP16's largest number: room for images unlike those measured.
_SAFE_MAGNITUDE = 8192


def to_fp16(graph: Graph, images: Batch) -> Graph:
    """Run in FP16 whatever stays well inside its range on `images`. The graph's input and output stay FP32."""
    computed = ["images", *(node.output for node in graph.nodes if node.op != "Shape")]
    peaks = {name: max(-low, high) for name, (low, high) in measure_ranges(graph, computed, images).items()}
    peaks |= {name: np.abs(value).max() for name, value in graph.constants.items() if value.dtype.kind == "f"}
    halves: set[str] = set()

    def cast(new: Graph, value: Operand, half: bool) -> Operand:
        if not isinstance(value, str):
            return value.astype(np.float16) if half else value
        if (value in halves) == half:
            return value
        return new.add("Cast", value, to=TensorProto.FLOAT16 if half else TensorProto.FLOAT)

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
        if node.op == "Shape":
            return None
        fits = all(peaks.get(name, 0) < _SAFE_MAGNITUDE for name in (*node.inputs, node.output))
        half = fits and node.op not in _ALWAYS_FP32 and node.output != graph.output
        pairs = zip(node.inputs, inputs, strict=True)
        output = new.add(node.op, *(cast(new, v, half) if name in peaks else v for name, v in pairs), **node.attributes)
        if half:
            halves.add(output)
        return output

    return graph.rewrite(rule)
