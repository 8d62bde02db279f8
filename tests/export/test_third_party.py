import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import zoo
from as_run import BF16
from PIL import Image
from scipy import ndimage

from edgeproof.audit import audit
from edgeproof.datasets import load_dataset
from edgeproof.export import export
from edgeproof.runtime import Bundle, InputError, load
from edgeproof.runtime.images import to_batch

PIXELS = np.uint8(255 * ndimage.zoom(np.random.default_rng(0).random((40, 2, 2, 3)), (1, 8, 8, 1), order=1))
MEAN, STD = np.float32([0.1, 0.2, 0.3]), np.float32([0.9, 1, 1.1])


def original(model, pixels):
    return model(torch.from_numpy((to_batch(pixels) - MEAN[:, None, None]) / STD[:, None, None])).detach().numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"dynamo": True}) for name in zoo.ARCHITECTURES),
        ("resnet", {"opset": 9, "fixed_batch": 1}),
        ("mobilenet", {"opset": 11, "fixed_batch": 2}),
        ("vit", {"opset": 14}),
        ("vit", {"opset": 17, "fixed_batch": 1}),
    ],
    ids=str,
)
def test_every_variant_of_a_third_party_model_loads_and_answers_like_it(name, options, tmp_path, npz):
    model = zoo.exported(name, tmp_path / "model.onnx", **options)
    result = export(tmp_path / "model.onnx", out=tmp_path / "bundle", data=npz(PIXELS), mean=MEAN, std=STD)
    expected, bundle = original(model, PIXELS), Bundle.open(result.bundle)
    tolerances = {"reference": 1e-5, "fp32": 1e-5, "int8-cpu": 0.05, "fp16-tensorrt": 3e-3, "int8-tensorrt": 0.05}
    tolerances |= dict.fromkeys([*BF16, "int8-openvino"], 0.05)
    assert set(bundle.manifest.variants) == set(tolerances)
    for variant, tolerance in tolerances.items():
        classifier = load(result.bundle, variant=variant, backend="openvino" if "openvino" in variant else "cpu")
        assert np.abs(classifier.logits(PIXELS) - expected).mean() < tolerance * expected.std()
        graph = onnx.load(bundle.graph_file(variant)).graph
        types = {tensor.data_type for tensor in graph.initializer if len(tensor.dims) > 1}
        assert (onnx.TensorProto.INT8 in types, onnx.TensorProto.FLOAT16 in types) == (
            "int8" in variant,
            "tensorrt" in variant,
        )
        assert bool(graph.input[0].type.tensor_type.shape.dim[0].dim_param) == (not result.notes)
    assert not result.notes or (name, options.get("fixed_batch")) == ("vit", 1)


def test_resize_crop_and_class_names_are_recorded_and_used(tmp_path, cli):
    model = zoo.exported("resnet", tmp_path / "model.onnx", opset=17)
    (tmp_path / "names.txt").write_text("a\nb\nc\nd\ne\n")
    numbers = ("--mean", "0.1,0.2,0.3", "--std", "0.9,1,1.1", "--resize", 20, "--crop", 16)
    assert cli("export", "model.onnx", "--out", "bundle", "--classes", "names.txt", *numbers)[0] == 0
    photo = Image.fromarray(PIXELS[0]).resize((90, 60))
    expected = original(model, np.asarray(photo.resize((30, 20), Image.BILINEAR))[None, 2:18, 7:23])
    classifier = load(tmp_path / "bundle")
    np.testing.assert_allclose(classifier.logits(photo), expected, atol=1e-4)
    assert classifier.predict(photo)[0].label == "abcde"[expected.argmax()]


def test_a_file_is_not_quantized_twice(bundles, tmp_path):
    for variant, cause in [("int8-cpu", "already quantized"), ("fp16-tensorrt", "already FP16")]:
        with pytest.raises(InputError, match=cause):
            export(bundles["dcc-ecnn"] / f"{variant}.onnx", out=tmp_path / "bundle")


def test_force_does_not_replace_the_folder_that_holds_the_model(copy_bundle):
    bundle = copy_bundle("dcc-ecnn")
    with pytest.raises(InputError, match="would be replaced"):
        export(bundle / "fp32.onnx", out=bundle, force=True)


@pytest.mark.parametrize(("file", "folder"), [("resnet8-float", "cifar10"), ("mnist-cntk", "mnist")])
def test_a_published_model_keeps_its_answers_through_export_and_audit(test_data, tmp_path, file, folder):
    bundle = export(
        test_data.parent / f"models/{file}.onnx", out=tmp_path / "b", data=test_data / folder, std=1 / 255
    ).bundle
    dataset = load_dataset(test_data / folder)
    test = dataset.test[:200]
    (logits,) = onnxruntime.InferenceSession(bundle / "fp32.onnx").run(None, {"images": to_batch(test.items)})
    assert (logits.argmax(1) == test.labels).mean() == {"cifar10": 0.89, "mnist": 0.995}[folder]
    assert (logits.min() < 0, load(bundle).classes) == (True, dataset.classes)
    result = audit(bundle, data=test_data / folder, eps=1 / 255, samples=100, effort="quick")
    assert [model.doubts for model in result.models] == [()] * 3
    assert result.candidates[1].clean == pytest.approx(result.reference.clean, abs=0.06)
