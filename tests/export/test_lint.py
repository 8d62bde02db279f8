from dataclasses import replace

import numpy as np
import pytest
from sketch import Sketch

from edgeproof.export import ExportError, export, lint_for_tensorrt
from edgeproof.export.targets import CPU, TARGETS, TENSORRT
from edgeproof.graph import to_bytes
from edgeproof.runtime import InputShape

f32, i8 = np.float32, np.int8
WEIGHT = np.ones((3, 3, 1, 1), i8)


def conv(grid=None, axis=0, bias=False, opset=19):
    graph, grid = Sketch(InputShape(channels=3, height=1, width=1), 3, opset=opset), grid or (f32(0.1), i8(0))
    x = graph.add("DequantizeLinear", graph.add("QuantizeLinear", graph.images, *grid), *grid)
    weight = graph.add("DequantizeLinear", WEIGHT, f32([1, 2, 3]), i8([0] * 3), axis=axis)
    biases = [graph.add("DequantizeLinear", np.int32([1, 2, 3]), f32(1))] if bias else []
    graph.output = graph.add("Flatten", graph.add("Conv", x, weight, *biases))
    return graph.model


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"grid": (f32(0.1), i8(5))}, "QuantizeLinear_0 is asymmetric"),
        ({"grid": (f32(0.1), np.uint8(0))}, "QuantizeLinear_0 is uint8"),
        ({"grid": (f32(0.1),)}, "QuantizeLinear_0 is uint8"),
        ({"grid": (f32(-0.1), i8(0))}, "QuantizeLinear_0 has a scale that is not positive"),
        ({"grid": (f32([1, 2, 3]), i8([0] * 3))}, "QuantizeLinear_0 quantizes an activation per channel"),
        ({"grid": (np.float16(1e-6), i8(0))}, "QuantizeLinear_0 rounds an activation with a scale that is too small"),
        ({"grid": (np.float16(0.1), i8(0)), "opset": 18}, "QuantizeLinear_0 has an FP16 scale, which needs opset 19"),
        ({"axis": 1}, "DequantizeLinear_2 has its scales along axis 1"),
        ({"bias": True}, "DequantizeLinear_3 holds an int32 bias"),
    ],
)
def test_the_node_that_breaks_a_rule_is_named(options, problem):
    assert lint_for_tensorrt(conv()) == []
    assert problem in lint_for_tensorrt(conv(**options))[0]


@pytest.mark.parametrize(
    ("op", "opset"), [("QLinearConv", 19), ("RandomNormalLike", 19), ("Loop", 19), ("GroupNormalization", 21)]
)
def test_operators_that_tensorrt_mishandles_are_named(op, opset):
    graph = Sketch(InputShape(channels=3, height=1, width=1), 3, opset=opset)
    graph.output = graph.add(op, graph.images)
    assert f"node node_{op}_0" in lint_for_tensorrt(graph.model)[0]


def test_export_runs_the_lint(checkpoints, npz, sample, tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, "tensorrt", replace(TENSORRT, scheme=CPU.scheme))
    with pytest.raises(ExportError, match=r"int8-tensorrt: the QuantizeLinear node \S+ is"):
        export(checkpoints["dcc-ecnn"], out=tmp_path / "bundle", data=npz(sample.train.items[:40]))
    assert not (tmp_path / "bundle").exists()


def test_doctor_lints_a_file(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(to_bytes(conv(bias=True)))
    code, out, _ = cli("doctor", "model.onnx")
    assert (code, "int32 bias" in out) == (2, True)
