"""A graph's nodes in the twin's terms. Fused integer operators become dequantize, compute, quantize."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import helper

_MICROSOFT = "com.microsoft"
_ALSO_STANDARD = ("QuantizeLinear", "DequantizeLinear", "Gelu")
_FUSED = {
    "": ("QLinearConv", "QLinearMatMul"),
    _MICROSOFT: (
        *("QGemm", "QLinearAdd", "QLinearAveragePool", "QLinearConcat", "QLinearGlobalAveragePool"),
        *("QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid", "QLinearSoftmax"),
    ),
}


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    """With its domain in front, unless that is the standard one."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    only_if: tuple[tuple[str, bool], ...] = ()
    """For a node inside If: each condition around it, outermost first, with the value that lets it run."""


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def read_nodes(graph: onnx.GraphProto) -> Iterator[Node]:
    for proto in graph.node:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        inputs, outputs = list(proto.input), list(proto.output)
        while inputs and not inputs[-1]:
            inputs.pop()
        if (domain, proto.op_type) == ("", "If"):
            yield from _flattened(Node("If", inputs, outputs, attributes))
        elif proto.op_type in _FUSED.get(domain, ()) and not attributes.pop("channels_last", 0):
            yield from _unfused(Node(proto.op_type, inputs, outputs, attributes))
        else:
            standard = not domain or (domain == _MICROSOFT and proto.op_type in _ALSO_STANDARD)
            yield Node(proto.op_type if standard else f"{domain}.{proto.op_type}", inputs, outputs, attributes)


def _flattened(node: Node) -> Iterator[Node]:
    """The nodes of both branches, under names of their own, and for each output one that takes the side that ran."""
    sides = []
    for wanted, key in ((True, "then_branch"), (False, "else_branch")):
        branch = node.attributes[key]
        inner = [*(Node("Constant", [], [t.name], {"value": t}) for t in branch.initializer), *read_nodes(branch)]
        own = {name: f"{node.outputs[0]} {key} {name}" for each in inner for name in each.outputs if name}
        for each in inner:
            inputs, outputs = ([own.get(name, name) for name in names] for names in (each.inputs, each.outputs))
            only_if = ((node.inputs[0], wanted), *((own.get(name, name), value) for name, value in each.only_if))
            yield replace(each, inputs=inputs, outputs=outputs, only_if=only_if)
        sides.append([own.get(value.name, value.name) for value in branch.output])
    for output, *both in zip(node.outputs, *sides, strict=True):
        yield Node("If", [node.inputs[0], *both], [output])


def _unfused(node: Node) -> Iterator[Node]:
    """Each quantized operand is three inputs: the integers, their scale and their zero point."""
    op, (output,), inputs = node.op.removeprefix("QLinear").removeprefix("Q"), node.outputs, [*node.inputs, *[""] * 9]
    bias, weight_axis = "", -1
    if op == "Concat":
        operands, result = node.inputs[2:], inputs[:2]
    elif op == "Conv":
        operands, result, bias, weight_axis = inputs[:6], inputs[6:8], inputs[8], 0
    elif op == "Gemm":
        operands, result, bias, weight_axis = (
            inputs[:6],
            inputs[7:9],
            inputs[6],
            0 if node.attributes.get("transB") else 1,
        )
    else:
        count = 6 if op in ("Add", "MatMul", "Mul") else 3
        operands, result = inputs[:count], inputs[count : count + 2]

    real = [f"{output} operand {number}" for number in range(len(operands) // 3)]
    for number, name in enumerate(real):
        axis = {"axis": weight_axis} if number == 1 else {}
        yield Node("DequantizeLinear", operands[3 * number : 3 * number + 3], [name], axis)
    attributes = node.attributes | ({"beta": node.attributes.get("alpha", 1.0)} if op == "Gemm" else {})
    if bias:
        yield Node("Mul", [inputs[1], inputs[4]], [f"{output} bias scale"])
        yield Node("DequantizeLinear", [bias, f"{output} bias scale"], [f"{output} bias"], {"axis": -1})
        real.append(f"{output} bias")
    yield Node(op, real, [f"{output} real" if result[0] else output], attributes)
    if result[0]:
        yield Node("QuantizeLinear", [f"{output} real", *result], [output])
