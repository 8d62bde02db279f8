"""A model file that cannot be exported is refused with its true cause."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from edgeproof.export import export
from edgeproof.graph import ModelFile, OnnxFile, Original
from edgeproof.runtime import InputError


def small_model(file, weight=1.0, last="Relu"):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node(last, ["c"], ["r"], "mine", domain="com.microsoft" * (last == "Inverse")),
        helper.make_node("Flatten", ["r"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in [("x", ["n", 3, 8, 8]), ("y", ["n", 4])])
    weights = [numpy_helper.from_array(np.full((4, 3, 8, 8), weight, np.float32), "w")]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), file)
    return file


def test_nan_scores_are_named_and_not_put_down_to_batch_mates(tmp_path):
    file = OnnxFile.read(small_model(tmp_path / "model.onnx", -1, "Log"))
    assert not ModelFile.third_party(Original("model", file, {}), None).interface.alone
    with pytest.raises(InputError, match=r"model\.onnx gives NaN or infinite scores"):
        export(file.path, out=tmp_path / "bundle")


def test_an_operator_is_named_with_its_domain(tmp_path):
    with pytest.raises(InputError, match=r"uses com\.microsoft\.Inverse \(the node mine\).*its original"):
        export(small_model(tmp_path / "model.onnx", last="Inverse"), out=tmp_path / "bundle")


def save_ort(file):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(file), 4
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(small_model(file.with_name("source.onnx")), options)


@pytest.mark.parametrize("name", ["model.bin", "model.onnx"])
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (save_ort, r"\.ort format: give the \.onnx"),
        (lambda file: torch.save({}, file), "PyTorch.*ONNX"),
        (lambda file: torch.save({}, file, _use_new_zipfile_serialization=False), "PyTorch.*ONNX"),
    ],
)
def test_another_tools_sound_file_is_not_called_damaged(tmp_path, name, save, cause):
    save(tmp_path / name)
    with pytest.raises(InputError, match=cause):
        export(tmp_path / name, out=tmp_path / "bundle")
