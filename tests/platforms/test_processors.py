"""The runtime on emulated processors, against its answers on this one."""

import io
import json
from functools import cache
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from machines import CPUINFO, NATIVE
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from servers import running

from edgeproof.runtime import Bundle, load
from edgeproof.runtime.probes import TOLERANCE, logit_error

# What a refusal says when the engine was tried and went wrong, rather than being known not to suit.
FAULTS = ("probe logits", "is not the model that the manifest describes")


def tolerance(processor, precision):
    """Another x86 processor does the same integer arithmetic, and one that saturates may be under 1% off."""
    return 0.004 if (processor, precision) == ("Haswell", "int8") else TOLERANCE[precision] / 4


@pytest.fixture(scope="module")
def survey(bundles, sample, tmp_path_factory):
    np.save(images := tmp_path_factory.mktemp("images") / "images.npy", sample.test.items[:16])
    return cache(lambda machine, name: machine.run(Path(__file__).parent / "survey.py", bundles[name], images))


@pytest.mark.parametrize("processor", CPUINFO)
def test_each_variant_gives_the_same_answers_or_is_refused(
    emulate, survey, bundles, processor, model_name, record_property
):
    here, there = survey(NATIVE, model_name), survey(emulate(processor), model_name)
    assert (list(there["engines"]), there["problems"]) == (list(here["engines"]), [])
    for backend, answers in there["answers"].items():
        for name, found in answers.items():
            expected, precision = (
                here["answers"][backend][name],
                Bundle.open(bundles[model_name]).variant(name).precision,
            )
            if refusal := found.get("refusal"):
                record_property(f"{name} on {backend}", refusal)
                assert precision != "fp32", refusal
                assert name in refusal and "\n" not in refusal, refusal
                assert not any(fault in refusal for fault in FAULTS), refusal
            elif "logits" in expected:
                record_property(f"{name} on {backend}", error := logit_error(found["logits"], expected["logits"]))
                assert error < tolerance(processor, precision), (backend, name)


@pytest.mark.parametrize("processor", CPUINFO)
def test_a_bundle_opens_by_default_and_no_verdict_from_here_holds_there(emulate, survey, processor, model_name):
    here, there = survey(NATIVE, model_name), survey(emulate(processor), model_name)
    assert there["default"].get("variant") == "fp32", there["default"]
    assert logit_error(there["default"]["logits"], here["default"]["logits"]) < tolerance(processor, "fp32")
    assert not set(there["engines"].values()) & set(here["engines"].values())


def test_full_range_weights_do_saturate_without_vnni(emulate, tmp_path):
    """Or the comparison on that processor would show nothing."""
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "weights"], ["y"])],
        "sum",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, [16, 16])],
        [helper.make_tensor_value_info("y", TensorProto.INT32, [16, 16])],
        [numpy_helper.from_array(np.full((16, 16), 127, np.int8), "weights")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    (tmp_path / "sum.onnx").write_bytes(model.SerializeToString())
    program = """
import sys, numpy, onnxruntime
print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": numpy.full((16, 16), 255, "u1")})[0].max())
"""
    assert emulate("Haswell").run("-c", program, tmp_path / "sum.onnx") == 8 * (2**15 - 1) < 16 * 255 * 127


def test_the_server_reads_each_kind_of_photo_on_arm(emulate, bundles, sample):
    pillow_heif.register_heif_opener()
    machine, photo = (
        emulate("cortex-a76"),
        Image.fromarray(sample.test.items[0, ..., 0]).convert("RGB").resize((84, 84)),
    )
    with running(bundles["apode"], python=machine.python, **machine.environment) as server:
        for kind in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF"):
            photo.save(file := io.BytesIO(), kind)
            status, answer = server.ask("/predict", file.getvalue())
            assert status == 200, (kind, answer)
            (expected,) = load(bundles["apode"]).predict(Image.open(file))
            np.testing.assert_allclose(json.loads(answer)["probabilities"], expected.probabilities, atol=0.01)
