import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from edgeproof.cli import demo
from edgeproof.compress import distillation, layers
from edgeproof.datasets import SAMPLE, load_dataset
from edgeproof.export.shipping import data as search_data
from edgeproof.export.shipping import stages
from edgeproof.runtime import load
from edgeproof.runtime.bundle import sha256
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.probes import probe_images
from edgeproof.train import load_checkpoint
from edgeproof.train.presets import PRESETS, Preset


@pytest.mark.parametrize(("model", "folder"), [("apode", "mnist"), ("dcc-ecnn", "cifar10")])
def test_the_whole_chain_on_real_data(cli, test_data, npz, tmp_path, model, folder):
    dataset, checkpoint, bundle = (
        load_dataset(test_data / folder),
        tmp_path / "model.safetensors",
        tmp_path / "bündle 1",
    )
    part = npz(dataset.train.items[:2500], dataset.train.labels[:2500])
    code, out, _ = cli(
        "train", model, "--data", part, "--out", checkpoint, "--epochs", 3, "--augmentation", "none", "--json"
    )
    assert code == 0
    assert json.loads(out)["test_accuracy"] > 0.25

    code, out, _ = cli("export", checkpoint, "--out", bundle, "--data", test_data / folder, "--target", "cpu")
    assert (code, "int8-cpu" in out) == (0, True)

    code, out, _ = cli(
        "audit", bundle, "--data", test_data / folder, "--eps", "2/255", "--samples", 40, "--effort", "quick", "--json"
    )
    result = json.loads(out)
    assert (code, result["verdict"], result["samples"], result["eps"]) == (3, "inconclusive", 40, 2 / 255)
    for row in (result["reference"], *result["candidates"]):
        assert row["clean"] == pytest.approx(result["reference"]["clean"], abs=0.15)
        assert row["robust"] is not None


def test_the_demo_runs_twice_and_overwrites_nothing(cli, checkpoints, tmp_path, monkeypatch):
    for name, file in checkpoints.items():
        info = load_checkpoint(file).info
        monkeypatch.setitem(PRESETS[name], "small", Preset(info.model, info.recipe))
        monkeypatch.setitem(demo.EPOCHS_AND_AUGMENTATION, name, (1, "none"))
    monkeypatch.setattr(demo, "AUDITED_IMAGES", 20)
    monkeypatch.setattr(search_data, "_FEWEST_SCREENED", 20)
    monkeypatch.setattr(search_data, "calibration_count", lambda shape: 16)
    monkeypatch.setattr(distillation, "MOST_UPDATES", 1)
    monkeypatch.setattr(demo, "_MAX_DROP", 1)  # So that these barely trained models have enough to lose.
    monkeypatch.setattr(stages, "_STEPS", ())
    monkeypatch.setattr(layers, "MAX_BLOCKS", 2)

    code, out, _ = cli("demo", "--out", tmp_path)
    assert code == 0
    assert {line.split()[0].rstrip(",") for line in out.splitlines() if " ms " in line} == {
        "reference",
        "fp32",
        "int8-cpu",
    }
    assert out.count("Shipped fp32: INCONCLUSIVE") == 2, "twenty images can pass nothing"
    written = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}

    code, out, _ = cli("demo", "--out", tmp_path, "--json")
    assert (code, len(json.loads(out)["apode"]["predictions"])) == (0, 4)
    assert all(file.stat().st_mtime_ns == time for file, time in written.items())


def test_predict_takes_files_and_folders(cli, bundles, sample, tmp_path):
    (tmp_path / "folder").mkdir()
    files = [tmp_path / "one.png", tmp_path / "folder/[red]two\x1b.png", tmp_path / "folder/three.PNG"]
    for file, pixels in zip(files, sample.test.items, strict=False):
        Image.fromarray(pixels[..., 0]).save(file)
    code, out, err = cli("predict", bundles["apode"], files[0], tmp_path / "folder", "--json")
    assert (code, "Using fp32 on cpu" in err) == (0, True)
    assert json.loads(out) == [
        {"file": str(file), "index": p.index, "label": p.label, "probabilities": pytest.approx(p.probabilities)}
        for file, p in zip(files, load(bundles["apode"]).predict(sample.test.items[:3]), strict=True)
    ]
    assert "[red]two\\x1b.png" in cli("predict", bundles["apode"], files[1])[1]


def test_names_survive_an_ascii_terminal(bundles, sample, tmp_path):
    Image.fromarray(sample.test.items[0, ..., 0]).save(file := tmp_path / "café.png")
    command = [sys.executable, "-m", "edgeproof.cli", "predict", bundles["apode"], file]
    options = {"capture_output": True, "check": True, "env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    assert rb"caf\xe9.png" in subprocess.run(command, **options).stdout
    assert json.loads(subprocess.run([*command, "--json"], **options).stdout)[0]["file"] == str(file)


def test_pass_exits_0_and_fail_exits_1(cli, copy_bundle):
    bundle = copy_bundle("dcc-ecnn")
    arguments = (
        "audit",
        bundle,
        "--data",
        SAMPLE,
        "--variant",
        "fp32",
        "--eps",
        "2/255",
        "--samples",
        200,
        "--effort",
        "quick",
    )
    code, out, _ = cli(*arguments)
    assert (code, out.splitlines()[-1]) == (0, "Verdict: PASS")

    model, manifest = onnx.load(bundle / "fp32.onnx"), json.loads((bundle / "manifest.json").read_text())
    model.graph.initializer[-1].raw_data = np.float32([8] + [0] * 9).tobytes()  # The last layer's bias.
    content = model.SerializeToString()
    logits = CpuEngine(content).run(probe_images(load(bundle).input))
    manifest["variants"]["fp32"].update(sha256=sha256(content), probe_logits=logits.tolist())
    (bundle / "fp32.onnx").write_bytes(content)
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    code, out, _ = cli(*arguments)
    assert (code, out.splitlines()[-1]) == (1, "Verdict: FAIL")
    assert load(bundle).variant == "reference"
    verdicts = [
        json.loads(file.read_text())["verdict"] for file in sorted(Path().glob("edgeproof-audits/*/audit.json"))
    ]
    assert verdicts == ["pass", "fail"], "the second run keeps the first one's files"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train apode --data missing --out new", "missing: no such file"),
        ("train apode --data junk.npz --out new", "junk.npz is damaged"),
        ("train apode --data empty --out new", "holds no images"),
        (f"train apode --data {SAMPLE} --out model", "--force"),
        (f"train apode --data {SAMPLE} --out model/new", "not a writable folder"),
        (f"train alexnet --data {SAMPLE} --out new", "alexnet"),
        ("export missing --out new", "missing: no such file"),
        ("export junk.npz --out new", "junk.npz is damaged"),
        ("export model --out bundle", "--force"),
        ("export model --out model --force", "is a file"),
        ("export model --out new --precision int8", "give --data"),
        ("export model --out new --target gpu", "no target 'gpu'"),
        (f"audit missing --data {SAMPLE}", "no such bundle"),
        (f"audit model --data {SAMPLE}", "not a bundle"),
        (f"audit bundle --data {SAMPLE} --eps big", "such as 0.1 or 8/255"),
        (f"audit bundle --data {SAMPLE} --backend npu", "no backend 'npu'"),
        (f"audit bundle --data {SAMPLE} --eps 8", "did you mean 8/255"),
        (f"audit bundle --data {SAMPLE} --out bundle/here", "inside the bundle"),
        (f"audit bundle --data {SAMPLE} --cifar10-c empty", "labels.npy: no such file"),
        ("audit bundle", "--data"),
        ("predict bundle missing.png", "missing.png: no such file"),
        ("predict bundle junk.npz", "junk.npz is damaged or is not an image"),
        ("predict bundle empty", "no image files"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(cli, bundles, checkpoints, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bundles["apode"], "bundle")
    shutil.copy(checkpoints["apode"], "model")
    (tmp_path / "junk.npz").write_bytes(b"junk" * 10)
    (tmp_path / "empty").mkdir()
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    code, out, err = cli(*command.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("error", [ZeroDivisionError, EOFError])
def test_a_crash_does_not_look_like_a_fail(cli, monkeypatch, error):
    def crash(*_, **__):
        raise error

    monkeypatch.setattr("edgeproof.runtime.load", crash)
    code, _, err = cli("predict", "bundle", "image.png")
    assert (code, "This is a bug" in err) == (70, True)


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [("torch", ["demo"], "[train,cpu]"), ("onnxruntime", ["predict", "{}", "x"], "[cpu]")],
)
def test_a_missing_extra_names_its_install_line(bundles, tmp_path, module, command, extra):
    program = f"import sys; sys.modules[{module!r}] = None; from edgeproof.cli import main; sys.exit(main())"
    arguments = [word.format(bundles["apode"]) for word in command]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"pip install '.{extra}'" in done.stderr
