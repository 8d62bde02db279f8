"""A graph that names another file, whose weights its hash would not cover."""

import json

import hues
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from edgeproof.audit import audit
from edgeproof.export import export
from edgeproof.runtime import InputError, load
from edgeproof.runtime.bundle import sha256
from edgeproof.runtime.external import check_self_contained, has_external_data
from edgeproof.runtime.triton import write_triton


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """Its `fp32` has the right hash, and its weights are in the working folder."""
    monkeypatch.chdir(tmp_path)
    bundle = export(hues.write(tmp_path / "model.onnx"), out="bundle", precisions=["fp32"]).bundle
    onnx.save(
        onnx.load(bundle / "fp32.onnx"), "fp32.onnx", save_as_external_data=True, location="w.bin", size_threshold=30
    )
    manifest, file = (
        json.loads((bundle / "manifest.json").read_text()),
        (tmp_path / "fp32.onnx").replace(bundle / "fp32.onnx"),
    )
    manifest["variants"]["fp32"]["sha256"] = sha256(file.read_bytes())
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    return bundle


def test_it_is_refused_wherever_it_would_be_loaded(bundle, npz):
    uses = [
        lambda: load(bundle, backend="cpu"),
        lambda: load(bundle, backend="openvino"),
        lambda: write_triton(bundle, out="repository"),
        lambda: audit(bundle, data=npz(*hues.images(9))),
    ]
    for use in uses:
        with pytest.raises(InputError, match=r"fp32\.onnx keeps weights in another file"):
            use()


def in_attribute(value):
    return helper.make_graph([helper.make_node("Any", [], [], held=value)], "g", [], [])


def sparse(tensor):
    return helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(1)), [1])


TO_GRAPH = [
    lambda tensor: helper.make_graph([], "g", [], [], [tensor]),
    lambda tensor: helper.make_graph([], "g", [], [], sparse_initializer=[sparse(tensor)]),
    in_attribute,
    lambda tensor: in_attribute([tensor]),
    lambda tensor: in_attribute(sparse(tensor)),
    lambda tensor: in_attribute([sparse(tensor)]),
]


@given(st.sampled_from(TO_GRAPH), st.lists(st.booleans(), max_size=3), st.booleans(), st.booleans())
def test_it_is_found_wherever_onnx_can_hold_a_tensor_and_the_word_alone_is_not(place, nesting, in_function, external):
    tensor = numpy_helper.from_array(np.float32([1]), "location")
    if external:
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="w.bin")
    graph = place(tensor)
    for as_list in nesting:
        graph = in_attribute([graph] if as_list else graph)
    functions = [helper.make_function("d", "f", [], [], in_attribute(graph).node, [])] * in_function
    model = helper.make_model(in_attribute(1.5) if in_function else graph, functions=functions)
    helper.set_model_props(model, {"location": "a field"})
    assert has_external_data(model.SerializeToString()) == external


@given(st.binary(max_size=40))
def test_other_bytes_get_one_clear_line_or_nothing(junk):
    try:
        assert check_self_contained("file", junk + b"location") is None
    except InputError as error:
        assert str(error).startswith("file ")
