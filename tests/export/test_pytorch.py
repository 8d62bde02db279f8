"""Modules, and small models of timm and transformers that are built here, against their own libraries."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from foreign import IMAGES
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from edgeproof.audit import audit
from edgeproof.datasets.matching import positions
from edgeproof.export import ExportError, export
from edgeproof.graph.pytorch.from_timm import load_timm
from edgeproof.graph.pytorch.from_transformers import load_transformers
from edgeproof.graph.pytorch.hub import import_library
from edgeproof.runtime import Bundle, InputError, RequirementError, load
from edgeproof.runtime.images import fit, to_batch

NAMES = ("ant", "bee", "cat")
TIMM = {"input_size": [3, 32, 32], "crop_pct": 0.82, "interpolation": "bicubic", "mean": [0.4, 0.5, 0.6]}
TIMM |= {"std": [0.2, 0.3, 0.4], "crop_mode": "center"}


class Net(nn.Module):
    def __init__(self, channels=3, finish=lambda scores: scores):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.AvgPool2d(14))
        self.finish = finish

    def forward(self, x):
        return self.finish(self.layers(x).flatten(1))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """One has the models' own size, and the others make a crop's corner round up and down."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for width, height in [(32, 32), (97, 60), (50, 83), (61, 47), (20, 25), (120, 41)]:
        Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(folder / f"{width}.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def timm_folder(tmp_path_factory):
    folder, timm = tmp_path_factory.mktemp("timm"), import_library("timm")
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet", num_classes=3).state_dict(), folder / "model.safetensors")
    labels = {
        "label_names": ["n1", "n2", "n3"],
        "label_descriptions": dict(zip(["n1", "n2", "n3"], NAMES, strict=True)),
    }
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": TIMM, **labels}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def hf_folder(tmp_path_factory):
    folder, transformers = tmp_path_factory.mktemp("hf"), import_library("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(NAMES)))
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.82).save_pretrained(folder)
    return folder


def changed(folder, tmp_path, **fields):
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | fields))
    return copy


def test_a_module_is_exported_as_it_evaluates_and_is_left_as_it_was(tmp_path):
    module = Net(channels=1, finish=lambda scores: {"features": 2 * scores, "logits": scores}).double()
    bundle = export(module, out=tmp_path / "bundle", crop=16, mean=0.5, std=0.25, precisions=["fp32"]).bundle
    assert (module.training, module.layers[0].weight.dtype) == (True, torch.float64)
    expected = module.eval()(torch.from_numpy((IMAGES[:, :1] - 0.5) / 0.25).double())["logits"].detach()
    np.testing.assert_allclose(load(bundle).run(IMAGES[:, :1]), expected, atol=1e-5)
    assert Path(__file__).name.encode() not in (bundle / "fp32.onnx").read_bytes()


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (Net(), {}, "crop="),
        (Net(), {"crop": 4}, r"Net does not take images of shape \(4, 3, 4, 4\)"),
        (Net(finish=lambda x: (x, x)), {"crop": 16}, "returns 0, 1: name the class scores"),
        (Net(finish=lambda x: x if x.sum() > 0 else -x), {"crop": 16}, "Net cannot be exported by PyTorch"),
        (Net().state_dict(), {}, "not a OrderedDict"),
    ],
)
def test_a_module_that_cannot_be_used_gets_one_line(tmp_path, capfd, model, options, cause):
    with pytest.raises(InputError, match=cause):
        export(model, out=tmp_path / "bundle", **options)
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])


def test_an_export_that_differs_from_its_module_is_refused(tmp_path):
    module = Net(finish=lambda scores: scores + torch.onnx.is_in_onnx_export())
    with pytest.raises(ExportError, match="differs from the module"):
        export(module, out=tmp_path / "bundle", crop=16)


def test_a_timm_model_answers_a_photo_as_its_own_pipeline_does(timm_folder, photos, cli):
    timm = import_library("timm")
    model = timm.create_model(f"local-dir:{timm_folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(Image.open(file)) for file in photos])).detach().numpy()
    assert cli("export", f"timm:{timm_folder}", "--out", "bundle", "--precision", "fp32")[0] == 0
    np.testing.assert_allclose(load("bundle").logits(photos), expected, atol=1e-5 * np.abs(expected).max())
    manifest = Bundle.open("bundle").manifest
    assert (manifest.classes, manifest.class_ids) == (NAMES, ("n1", "n2", "n3"))
    assert manifest.provenance.model == f"timm:{timm_folder.name}"


def test_a_transformers_model_answers_as_its_own_pipeline_does_and_can_be_a_reference(hf_folder, photos, tmp_path):
    transformers = import_library("transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained(hf_folder)
    processor = transformers.AutoImageProcessor.from_pretrained(hf_folder, backend="pil")
    expected = model(**processor(list(map(Image.open, photos)), return_tensors="pt")).logits.detach().numpy()
    asking_for_code = changed(hf_folder, tmp_path, _attn_implementation_internal="a/b", auto_map={"AutoConfig": "x.Y"})
    (asking_for_code / "x.py").write_text("raise SystemExit")
    bundle = export(f"hf:{asking_for_code}", out=tmp_path / "bundle", precisions=["fp32"]).bundle
    np.testing.assert_allclose(load(bundle).logits(photos), expected, atol=1e-5 * np.abs(expected).max())
    assert load(bundle).classes == NAMES
    result = audit(bundle / "fp32.onnx", reference=f"hf:{hf_folder}", data=photos[0].parent, checks=["clean"])
    assert (result.reference.name, result.candidates[0].clean) == (f"hf:{hf_folder.name}", 1)


def assert_repeats(published, pipeline, photos):
    shape, given = published.described({})
    mean, std = (np.reshape(given[name], (-1, 1, 1)) for name in ("mean", "std"))
    for image in map(Image.open, photos):
        ours = to_batch(fit(image, shape)[None])[0]
        np.testing.assert_allclose(((ours[::-1] if given["bgr"] else ours) - mean) / std, pipeline(image), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ViT", {"size": {"height": 32, "width": 24}}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": {"height": 32, "width": 32}}),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "resample": 0}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_each_family_of_processors_is_repeated(hf_folder, photos, tmp_path, family, options):
    processor = getattr(import_library("transformers"), f"{family}ImageProcessorPil")(**options)
    processor.save_pretrained(folder := changed(hf_folder, tmp_path))
    assert_repeats(load_transformers(str(folder)), lambda image: processor(image)["pixel_values"][0], photos)


def test_timms_squash_is_repeated_and_its_padding_is_refused(timm_folder, photos, tmp_path):
    squashed = load_timm(str(changed(timm_folder, tmp_path / "a", pretrained_cfg=TIMM | {"crop_mode": "squash"})))
    assert_repeats(squashed, squashed.pipeline, photos)
    padded = load_timm(str(changed(timm_folder, tmp_path / "b", pretrained_cfg=TIMM | {"crop_mode": "border"})))
    with pytest.raises(InputError, match="give --resize"):
        padded.described({})
    assert padded.described({"resize": 32})[0].hwc == (32, 32, 3)


@pytest.mark.parametrize("library", ["timm", "hf"])
def test_a_pickle_is_not_opened(request, tmp_path, library):
    folder = changed(request.getfixturevalue(f"{library}_folder"), tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"no model\.safetensors.*pickles"):
        export(f"{library}:{folder}", out=tmp_path / "bundle")


def test_other_weights_beside_a_timm_models_own_are_not_opened(timm_folder, tmp_path):
    (folder := changed(timm_folder, tmp_path)).joinpath("training_args.bin").write_bytes(b"no weights")
    assert load_timm(str(folder)).classes.names == NAMES


def test_what_is_no_trained_classifier_is_named(hf_folder, tmp_path):
    headless = changed(hf_folder, tmp_path / "a")
    weights = {name: x for name, x in load_file(hf_folder / "model.safetensors").items() if "classifier" not in name}
    save_file(weights, headless / "model.safetensors")
    for name, cause in [
        (f"hf:{headless}", "no weights for classifier"),
        (f"hf:{changed(hf_folder, tmp_path / 'b', model_type='custom')}", "never run"),
        (f"hf:{changed(hf_folder, tmp_path / 'c', model_type='gpt2')}", "not an image classifier"),
        (f"hf:{tmp_path / 'absent'}", "no such folder"),
        (hf_folder, "give it as hf:"),
        ("timm:resnet18.a1_in1kk", "is it resnet18.a1_in1k"),
    ]:
        with pytest.raises(InputError, match=cause):
            export(name, out=tmp_path / "bundle")


@pytest.mark.parametrize(("name", "library"), [("timm:resnet18", "timm"), ("hf:microsoft/resnet-50", "transformers")])
def test_a_missing_library_is_named(monkeypatch, tmp_path, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(
        RequirementError, match=re.escape(f"{library} is not installed: add it with `pip install '.[{library}]")
    ):
        export(name, out=tmp_path / "bundle")


def test_a_hub_name_is_fetched_file_by_file_from_one_commit(timm_folder, monkeypatch):
    def download(repository, file, revision):
        asked.append((repository, file, revision))
        return timm_folder / file

    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert load_timm("resnet18").name == "resnet18.a1_in1k"
    repository = "timm/resnet18.a1_in1k"
    assert asked == [(repository, "config.json", None), (repository, "model.safetensors", timm_folder.name)]


def test_the_packaged_wordnet_ids_are_timms():
    ids = import_library("timm").data.ImageNetInfo().label_names()
    assert positions(ids, list(map(str, range(1000)))) == list(range(1000))


def test_fp16_attention_of_pytorchs_own_layers_opens_on_onnx_runtime(tmp_path):
    """One of its passes would crash the process."""
    import_library("timm")  # It makes torchvision importable beside a torch for the CPU.
    from torchvision.models import VisionTransformer

    module = VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=5).eval()
    nn.init.normal_(module.heads.head.weight)
    result = export(module, out=tmp_path / "bundle", crop=32, targets=["cpu"], precisions=["fp16"])
    assert load(result.bundle, variant="fp16-cpu").logits(np.zeros((1, 32, 32, 3))).shape == (1, 5)
