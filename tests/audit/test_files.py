"""Auditing ONNX files from other exporters and quantizers."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import zoo
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from scipy import ndimage

from edgeproof.audit import audit
from edgeproof.audit.files import FileEngine, FileTwin, Interface, OnnxFile, Preprocessing, read_class_names
from edgeproof.datasets import load_dataset
from edgeproof.export import export
from edgeproof.runtime import InputError, load
from edgeproof.runtime.images import to_batch

PIXELS = np.uint8(255 * ndimage.zoom(np.random.default_rng(0).random((40, 2, 2, 3)), (1, 8, 8, 1), order=1))
IMAGES = to_batch(PIXELS)


def opened(path, **given):
    file = OnnxFile.read(path)
    interface = Interface.of(file, Preprocessing(**given), None)
    engine = FileEngine(file, interface)
    return engine, FileTwin(file, interface, alone=engine.alone)


def gradient(model, device="cpu"):
    images = torch.tensor(IMAGES[:7], requires_grad=True)
    return torch.autograd.grad(model(images.to(device))[:, 0].sum(), images)[0].flatten(1)


def quantized(source, file, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter(np.split(IMAGES, 20))

        def get_next(self):
            return next(({"x": batch} for batch in self.batches), None)

    quantization.quantize_static(source, file, Reader(), **options)


FORMS = {
    "qdq": lambda source, file: quantized(source, file, per_channel=True, reduce_range=True),
    "qoperator": lambda source, file: quantized(
        source,
        file,
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    ),
    "dynamic": lambda source, file: quantization.quantize_dynamic(
        source, file, weight_type=quantization.QuantType.QUInt8
    ),
    "fp16": lambda source, file: onnx.save(convert_float_to_float16(onnx.load(source)), file),
}


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
@pytest.mark.parametrize("options", [{"dynamo": True}, {"opset": 14}, {"opset": 17, "fixed_batch": 3}], ids=str)
def test_the_twin_follows_the_usual_architectures(name, options, tmp_path):
    model = zoo.exported(name, tmp_path / "model.onnx", **options)
    engine, twin = opened(tmp_path / "model.onnx")
    expected = model(torch.from_numpy(IMAGES)).detach().numpy()
    np.testing.assert_allclose(engine.run(IMAGES), expected, atol=1e-5)
    np.testing.assert_allclose(twin.output(torch.from_numpy(IMAGES).to(twin.device)), expected, atol=1e-4)
    assert torch.cosine_similarity(gradient(twin, twin.device), gradient(model)).min() > 0.999


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
@pytest.mark.parametrize("form", FORMS)
def test_the_twin_follows_onnx_runtimes_quantizers(name, form, tmp_path):
    model = zoo.exported(name, tmp_path / "float.onnx", opset=17)
    FORMS[form](tmp_path / "float.onnx", tmp_path / "model.onnx")
    engine, twin = opened(tmp_path / "model.onnx")
    assert OnnxFile.read(tmp_path / "model.onnx").precision == ("fp16" if form == "fp16" else "int8")
    expected = engine.run(IMAGES)
    assert np.abs(twin.output(torch.from_numpy(IMAGES).to(twin.device)) - expected).mean() < 0.02 * expected.std()
    assert torch.cosine_similarity(gradient(twin, twin.device), gradient(model)).mean() > 0.7


def test_a_dynamically_quantized_model_is_judged_one_image_at_a_time(tmp_path, npz):
    zoo.exported("resnet", tmp_path / "float.onnx", opset=17)
    FORMS["dynamic"](tmp_path / "float.onnx", file := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(file)
    singly = np.concatenate([session.run(None, {"x": image[None]})[0] for image in IMAGES])
    assert not np.array_equal(session.run(None, {"x": IMAGES})[0], singly)
    np.testing.assert_array_equal(opened(file)[0].run(IMAGES), singly)
    result = audit(file, data=npz(PIXELS, singly.argmax(1)), checks=["clean"])
    assert (result.reference.clean, "one image at a time" in result.notes[0]) == (1, True)


def linear(path, dims, *, dtype=TensorProto.FLOAT, before=(), after=(), constants=(), outputs=("y",)):
    """Whatever it is fed, flattened, times a fixed matrix. Returns that matrix."""
    weight = np.random.default_rng(1).normal(size=(768, 4)).astype(np.float32)
    steps = [*before, ("Cast", [], {"to": 1}), ("Reshape", ["rows"], {}), ("MatMul", ["weight"], {}), *after]
    names = ["x", *(f"v{index}" for index in range(len(steps) - 1)), "y"]
    nodes = [helper.make_node(op, [names[i], *more], [names[i + 1]], **kw) for i, (op, more, kw) in enumerate(steps)]
    values = {"weight": weight, "rows": np.array([-1, 768]), **dict(constants)}
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", dtype, dims)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in values.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return weight


DEQUANTIZED = {"before": [("DequantizeLinear", ["s", "z"], {})], "constants": {"s": np.float32(1), "z": np.int8(-128)}}
NHWC = PIXELS.astype(np.float32)


@pytest.mark.parametrize(
    ("dims", "options", "given", "expected"),
    [
        (
            ["n", 3, 16, 16],
            {},
            {"mean": [0.1, 0.2, 0.3], "std": 0.5},
            (IMAGES - np.float32([[[0.1]], [[0.2]], [[0.3]]])) / 0.5,
        ),
        (["n", 16, 16, 3], {}, {"std": 1 / 255}, NHWC),
        ([-1, 3, "h", "w"], {}, {"crop": 16}, IMAGES),
        (["n", 768], {}, {}, IMAGES),
        ([6, 768], {}, {"layout": "nhwc"}, NHWC / 255),
        ([768], {}, {}, IMAGES),
        ([3, 16, 16], {}, {}, IMAGES),
        ([1, 16, 16, 3], {"dtype": TensorProto.UINT8}, {}, NHWC),
        (["n", 16, 16, 3], {"dtype": TensorProto.INT8}, {"mean": 128 / 255, "std": 1 / 255}, NHWC - 128),
        *(
            (["n", 16, 16, 3], {"dtype": TensorProto.INT8, **DEQUANTIZED}, given, NHWC)
            for given in ({}, {"std": 1 / 255}, {"mean": 128 / 255, "std": 1 / 255})
        ),
    ],
)
def test_each_kind_of_input_is_fed_what_it_expects(tmp_path, dims, options, given, expected):
    weight = linear(tmp_path / "model.onnx", dims, **options)
    engine, twin = opened(tmp_path / "model.onnx", **given)
    logits = expected.reshape(40, -1) @ weight
    for found in (engine.run(IMAGES), twin.output(torch.from_numpy(IMAGES).to(twin.device))):
        np.testing.assert_allclose(found, logits, atol=1e-4 * np.abs(logits).max())


def test_an_unsupported_operator_is_named_and_gets_weaker_attacks_and_never_a_pass(tmp_path, npz, cli):
    weight = linear(tmp_path / "float.onnx", ["n", 3, 16, 16])
    linear(tmp_path / "odd.onnx", ["n", 3, 16, 16], after=[("Asinh", [], {})])
    data = npz(PIXELS, (IMAGES.reshape(40, -1) @ weight).argmax(1))
    code, out, err = cli(
        "audit",
        "odd.onnx",
        "--reference",
        "float.onnx",
        "--data",
        data,
        "--eps",
        "2/255",
        "--max-drop",
        10,
        "--checks",
        "adversarial",
        "--effort",
        "quick",
        "--json",
    )
    (candidate,), reference = json.loads(out)["candidates"], json.loads(out)["reference"]
    assert (code, list(candidate["after"]), candidate["drops"]["adversarial"]["upper"] < 0.1) == (
        3,
        ["square", "transfer"],
        True,
    )
    assert 0.5 <= candidate["robust"] == reference["robust"] < 1
    for text in (candidate["reasons"][0], err):
        assert "it uses Asinh" in text
        assert "weaker" in text
    code, _, err = cli("audit", "odd.onnx", "--data", data)
    assert (code, "Asinh" in err, "--eps" in err) == (2, True, True)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_bytes(b""), "is empty"),
        (lambda file: file.write_bytes(file.read_bytes()[:100]), "damaged"),
        (lambda file: file.write_bytes(bytes(100) + file.read_bytes()[100:]), "damaged"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda file: file.with_name("weights").unlink(), "weights, which is missing"),
        (lambda file: file.with_name("weights").write_bytes(b"short"), "damaged"),
        (lambda file: file.unlink(), "no such file"),
        (lambda file: linear(file, ["n", 5, 16, 16]), "does not fit"),
        (lambda file: linear(file, ["n", 768], outputs=("y", "v1")), "one output"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, npz, damage, cause):
    linear(file := tmp_path / "model.onnx", ["n", 3, 16, 16])
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights")
    assert opened(file)[0].classes == 4
    damage(file)
    with pytest.raises(InputError, match=rf"model\.onnx.*({cause})") as error:
        audit(file, data=npz(PIXELS, np.arange(40) % 4))
    assert "\n" not in str(error.value)


def test_an_auxiliary_head_is_not_taken_for_the_answer(tmp_path):
    linear(file := tmp_path / "model.onnx", ["n", 768], outputs=("v1", "y"))
    model = onnx.load(file)
    model.graph.output[0].name = model.graph.node[1].output[0] = model.graph.node[2].input[0] = "aux_logits"
    onnx.save(model, file)
    assert opened(file)[0].classes == 4


def test_a_form_that_shows_only_when_run_gets_the_weaker_attacks_in_a_bundle_too(tmp_path, npz):
    cubic = {
        "before": [("Resize", ["", "scales"], {"mode": "cubic"})],
        "constants": {"scales": np.float32([1, 1, 2, 2])},
    }
    linear(tmp_path / "model.onnx", ["n", 3, 8, 8], **cubic)
    bundle = export(tmp_path / "model.onnx", out=tmp_path / "bundle", targets=["cpu"]).bundle
    result = audit(bundle, data=npz(PIXELS, load(bundle).logits(PIXELS).argmax(1)), eps=0.01, effort="quick")
    assert (result.verdict, any("a form of Resize" in reason for reason in result.candidates[0].reasons)) == (
        "inconclusive",
        True,
    )


def test_external_data_cannot_come_from_outside_the_models_folder(tmp_path):
    (tmp_path / "folder").mkdir()
    linear(file := tmp_path / "model.onnx", ["n", 768])
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights")
    model = onnx.load(file, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights"
    (tmp_path / "folder/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside"):
        OnnxFile.read(tmp_path / "folder/model.onnx")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcat\r\ncafé, au lait \r\n\r\n"),
        ("a.json", '["cat", "café, au lait"]'),
        ("config.json", '{"id2label": {"1": "café, au lait", "0": "cat"}}'),
    ],
)
def test_class_names_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_class_names(tmp_path / name) == ["cat", "café, au lait"]


@pytest.fixture(scope="module")
def published(test_data):
    return test_data.parent / "models"


def test_the_resnet8_pair_has_onnx_runtimes_own_accuracies_and_no_robustness(published, test_data, npz, cli):
    test = load_dataset(test_data / "cifar10").test[:200]
    files, data = [published / f"resnet8-{kind}.onnx" for kind in ("float", "int8")], npz(test.items, test.labels)
    code, out, _ = cli(
        "audit",
        files[1],
        "--reference",
        files[0],
        "--data",
        data,
        "--std",
        "1/255",
        "--eps",
        "8/255",
        "--checks",
        "clean,adversarial",
        "--json",
    )
    result = json.loads(out)
    inputs = test.items.astype(np.float32), (test.items.astype(np.int16) - 128).astype(np.int8)
    for row, file, values in zip([result["reference"], *result["candidates"]], files, inputs, strict=True):
        session = onnxruntime.InferenceSession(file)
        answers = session.run(None, {session.get_inputs()[0].name: values})[0].argmax(1)
        assert (row["clean"], row["robust"], row["doubts"]) == ((answers == test.labels).mean(), 0, [])
    assert (code, result["terms"]["pixels"]) == (3, "uint8")
    assert "too little to lose" in result["candidates"][0]["reasons"][0]


def test_one_file_is_only_measured(published, test_data, npz, cli):
    test = load_dataset(test_data / "mnist").test[:200]
    code, out, _ = cli(
        "audit",
        published / "mnist-cntk.onnx",
        "--data",
        npz(test.items, test.labels),
        "--std",
        "1/255",
        "--effort",
        "quick",
        "--json",
    )
    result = json.loads(out)
    assert (code, result["verdict"], result["candidates"], result["reference"]["clean"]) == (0, None, [], 0.995)
    assert 0.25 < result["reference"]["robust"] < 0.75


@pytest.mark.parametrize("command", ["audit", "export"])
def test_wrong_preprocessing_stops_the_command(published, test_data, cli, tmp_path, command):
    code, _, err = cli(command, published / "resnet8-float.onnx", "--data", test_data / "cifar10", "--out", "out")
    assert (code, err.count("\n"), "preprocessing (--mean, --std" in err) == (2, 1, True)
    assert not (tmp_path / "out").exists()
