"""Run an ONNX graph in torch, node by node."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from ...runtime.errors import InputError
from ...runtime.manifest import EulerPath
from .operators import OPERATORS, round_trip


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Tensor]
    inputs: tuple[str, ...]
    output: str


class Twin:
    """A differentiable copy of a graph. It proposes attacks, and never decides whether they worked."""

    def __init__(self, model: bytes, name: str = "the graph") -> None:
        graph = onnx.load_model_from_string(model).graph
        if unsupported := sorted({problem for node in graph.node if (problem := _unsupported(node))}):
            raise InputError(f"cannot take gradients through {name}: it uses {', '.join(unsupported)}")
        if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in graph.initializer):
            raise InputError(f"{name} keeps its weights in another file, which its hash does not cover")
        self._name, self._output = name, graph.output[0].name
        self._constants = {t.name: torch.tensor(numpy_helper.to_array(t)) for t in graph.initializer}
        self._steps: list[_Step] = []
        producers = {node.output[0]: node for node in graph.node}
        for node in graph.node:
            step = _Step(partial(OPERATORS[node.op_type], **_attributes(node)), tuple(node.input), node.output[0])
            if all(name in self._constants for name in step.inputs):
                self._constants[step.output] = self._apply(step, self._constants)
            elif self._undoes(node, source := producers.get(node.input[0], node)):
                self._steps.append(_Step(round_trip, tuple(source.input), step.output))
            else:
                self._steps.append(step)
        self._steps = self._needed_for(self._output)
        self._last_reader = {name: step for step in self._steps for name in step.inputs}

    def __call__(self, images: Tensor, path: EulerPath | None = None) -> Tensor:
        values = {**self._constants, "images": images}
        if path is not None:
            values["path"] = torch.from_numpy(path)
        for step in self._steps:
            values[step.output] = self._apply(step, values)
            for name in step.inputs:
                if self._last_reader[name] is step and name != self._output:
                    values.pop(name, None)
        return values[self._output]

    def _undoes(self, node: onnx.NodeProto, source: onnx.NodeProto) -> bool:
        """Whether `node` dequantizes what `source` quantized, with the same single scale."""
        pair = (source.op_type, node.op_type) == ("QuantizeLinear", "DequantizeLinear")
        scale = self._constants.get(node.input[1]) if pair and source.input[1:] == node.input[1:] else None
        return scale is not None and scale.ndim == 0

    def _needed_for(self, output: str) -> list[_Step]:
        needed, steps = {output}, []
        for step in reversed(self._steps):
            if step.output in needed:
                needed.update(step.inputs)
                steps.append(step)
        return steps[::-1]

    def _apply(self, step: _Step, values: dict[str, Tensor]) -> Tensor:
        try:
            return step.function(*(values[name] if name else None for name in step.inputs))
        except NotImplementedError as error:
            raise InputError(f"cannot take gradients through {self._name}: {step.output} has {error}") from error


def _attributes(node: onnx.NodeProto) -> dict[str, object]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _unsupported(node: onnx.NodeProto) -> str | None:
    if node.domain not in ("", "ai.onnx") or node.op_type not in OPERATORS or len(node.output) != 1:
        return node.op_type
    try:
        inspect.signature(OPERATORS[node.op_type]).bind(*node.input, **_attributes(node))
    except TypeError as error:
        return f"a form of {node.op_type} ({error})"
    return None
