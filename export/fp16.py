"""FP16 written into the graph itself, since TensorRT 11 has no flag for it."""

import numpy as np
from onnx import TensorProto

from ..runtime.images import Batch
from .graph import Graph, Node, Operand
from .norms import fold_batch_norms
from .ranges import Calibration
from .serialize import describe

# Left out are those that sum many values or their squares, such as norms and global pools: a CPU hides their
# overflow by computing in FP32, and a GPU does not.
_HALVED = {
    *("Add", "AveragePool", "Clip", "Concat", "Conv", "Div", "Erf", "Expand", "Flatten", "Gather", "Gelu", "Gemm"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "MatMul", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Sigmoid"),
    *("Slice", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze"),
}
# An eighth of FP16's largest number: room for images unlike those measured.
_SAFE_MAGNITUDE = 8192
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


def to_fp16(graph: Graph, images: Batch) -> Graph:
    """Run in FP16 whatever stays well inside its range on `images`. The graph's input and output stay FP32."""
    graph = fold_batch_norms(graph)
    computed = [name for name, (kind, _) in describe(graph).items() if kind == TensorProto.FLOAT]
    computed = [name for name in computed if name not in graph.constants and name != "logits"]
    peaks = {name: max(-low, high) for name, (low, high) in Calibration(graph, images).ranges(computed).items()}
    peaks |= {name: np.abs(value).max(initial=0) for name, value in graph.constants.items() if value.dtype.kind == "f"}
    halves: set[str] = set()
    # The final layer and what follows it, so that two close logits do not become a tie.
    start = max((i for i, node in enumerate(graph.nodes) if node.op in ("Conv", "Gemm", "MatMul")), default=0)
    last = {node.output for node in graph.nodes[start:]}

    def cast(new: Graph, value: Operand, half: bool) -> Operand:
        if not isinstance(value, str):
            return value.astype(np.float16) if half else value
        if (value in halves) == half:
            return value
        return new.add("Cast", value, to=TensorProto.FLOAT16 if half else TensorProto.FLOAT)

    def rule(new: Graph, node: Node, inputs: list[Operand]) -> str | None:
        if node.op == "Shape":
            return None
        sizes = [peaks[name] for name in (*node.inputs, node.output) if name in peaks]
        fits = all(size == 0 or _SMALLEST_NORMAL < size < _SAFE_MAGNITUDE for size in sizes)
        half = fits and node.op in _HALVED and node.output in peaks and node.output not in last
        pairs = zip(node.inputs, inputs, strict=True)
        output = new.add(node.op, *(cast(new, v, half) if name in peaks else v for name, v in pairs), **node.attributes)
        if half:
            halves.add(output)
        return output

    return graph.rewrite(rule)
