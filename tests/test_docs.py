"""The commands, the Python and the links in the manual, run at a small size in a folder of the files that they name."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from devices import device
from onnxruntime import quantization
from PIL import Image
from servers import running
from sketch import Sketch
from torch import nn

from edgeproof.audit import audit
from edgeproof.compress import distillation
from edgeproof.datasets import Classes
from edgeproof.export import export
from edgeproof.export.shipping import stages
from edgeproof.graph import original
from edgeproof.graph.pytorch.published import Published
from edgeproof.runtime import InputShape
from edgeproof.train import load_checkpoint, train
from edgeproof.train.presets import PRESETS

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "checkpoints/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
SMALL = {
    "train": ["--epochs", "1", "--validation", "0"],
    "audit": ["--samples", "4", "--effort", "quick"],
    "ship": ["--samples", "4", "--effort", "quick"],
}
TINY_DCC = {"stem_channels": 16, "growth": 8, "depths": (1, 1, 1)}
ON_THIS_MACHINE = {"int8-tensorrt": "int8-cpu", "0.0.0.0": "127.0.0.1"}


def commands(page):
    lines = re.findall(r"^    ((?:\w+=\w+ )?(?:edgeproof|curl) .*)", page.read_text().replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def colour_classifier():
    """Tells blue from red, however its input was normalised."""
    graph = Sketch(InputShape(channels=3, height=224, width=224), 2)
    x = graph.add("Conv", graph.images, np.eye(3, dtype=np.float32)[:, :, None, None], strides=(16, 16))
    x = graph.add("Conv", x, np.float32([[-1, 0, 1], [1, 0, -1]])[:, :, None, None])
    graph.output = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    return onnx.load_from_string(graph.content)


def published_colour_classifier(name):
    """In place of a download."""
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2, bias=False))
    module[2].weight.data = torch.tensor([[-1.0, 0, 1], [1, 0, -1]])
    return Published(
        name,
        module,
        Classes(("blue", "red")),
        3,
        lambda x: np.transpose(x.resize((16, 16)), (2, 0, 1)) / 255,
        [],
        "torchvision",
    )


@pytest.fixture(scope="module")
def named_files(tmp_path_factory, sample, checkpoints):
    folder, rng = tmp_path_factory.mktemp("dócs and more"), np.random.default_rng(0)
    for index in range(50):
        name, colour = [("blue", (40, 90, 170)), ("red", (170, 90, 40))][index % 2]
        file = folder / "photos" / name / f"{index}.{['jpg', 'png', 'webp'][index % 3]}"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((colour + rng.integers(60, size=(40 + index, 60, 3))).astype(np.uint8)).save(file)
    for index, (pixels, label) in enumerate(zip(sample.test.items[:60], sample.test.labels, strict=False)):
        for name in ("mnist", "cifar10"):  # A folder of that name is taken in place of the download.
            (folder / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[..., 0]).save(folder / name / str(label) / f"{index}.png")
    for name in ("photo.jpg", "photo.png"):
        Image.open(folder / "photos/blue/0.jpg").save(folder / name)
    shutil.copytree(folder / "photos/red", folder / "more-photos")
    shutil.copytree(ROOT / "checkpoints", folder / "checkpoints")
    rows = (f"{file.parent.name}/{file.name},{file.parent.name}\n" for file in sorted(folder.glob("photos/*/*")))
    (folder / "photos/labels.csv").write_text("file,label\n" + "".join(rows))
    (folder / "names.txt").write_text("blue\nred\n")

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"images": rng.uniform(-3, 3, (2, 3, 224, 224)).astype(np.float32)}])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(colour_classifier(), folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader())
    size = load_checkpoint(checkpoints["apode"]).info.model.model_dump(exclude={"name"})
    train("apode", data=folder / "mnist", out=folder / "apode.safetensors", architecture=size, epochs=1, size=28)
    for name in ("apode-mnist-robust", "dcc-ecnn-cifar10-robust"):
        shutil.copy(folder / "apode.safetensors", folder / "checkpoints" / f"{name}.safetensors")
    train("dcc-ecnn", data=folder / "photos", out=folder / "model.safetensors", architecture=TINY_DCC, epochs=1)
    export(folder / "apode.safetensors", out=folder / "apode-bundle", data=folder / "mnist")
    export(folder / "float.onnx", out=folder / "bundle", data=folder / "photos")
    audit(folder / "bundle", data=folder / "photos", samples=4, effort="quick", eps=0.01, out=folder)
    return folder


@pytest.fixture
def workspace(named_files, checkpoints, tmp_path, monkeypatch):
    shutil.copytree(named_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stages, "_STEPS", (2,))
    monkeypatch.setattr(distillation, "MOST_UPDATES", 1)
    for library in original._LIBRARIES:
        monkeypatch.setitem(original._LIBRARIES, library, published_colour_classifier)
    for name, file in checkpoints.items():
        for preset in ("small", "paper"):
            tiny = replace(PRESETS[name][preset], config=load_checkpoint(file).info.model)
            monkeypatch.setitem(PRESETS[name], preset, tiny)


def make_way_for(out):
    (shutil.rmtree if out.is_dir() else lambda file: file.unlink(missing_ok=True))(out)


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_run(page, workspace, cli, monkeypatch):
    with ExitStack() as servers:
        address = ""
        for words in commands(page):
            monkeypatch.delenv("EDGEPROOF_API_KEY", raising=False)  # A line sets it only for itself.
            if "=" in words[0]:
                monkeypatch.setenv(*words.pop(0).split("="))
            program, *arguments = (re.sub(r"http://[\w.]+:8000", address, ON_THIS_MACHINE.get(w, w)) for w in words)
            if "--on" in arguments:
                arguments[arguments.index("--on") + 1] = device()
            if arguments[0] == "ship" and "--on" in arguments:  # The page goes on to use the variants of this bundle.
                arguments[arguments.index("--out") + 1] = "shipped"
            if program == "curl":
                if shutil.which("curl"):
                    answer = subprocess.check_output(["curl", "--noproxy", "*", "--fail", *arguments], text=True)
                    assert '"label"' in answer
            elif arguments[0] == "serve":
                address = servers.enter_context(running(*arguments[1:])).url
            else:
                if "--out" in arguments:
                    make_way_for(Path(arguments[arguments.index("--out") + 1]))
                code, _, error = cli(*arguments, *SMALL.get(arguments[0], ()))
                assert code == (3 if arguments[0] in ("audit", "ship") else 0), (words, error)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_runs(page, workspace, capsys):
    for block in blocks(page, "python"):
        exec(re.sub(r"samples=\d+", "samples=4, effort='quick'", re.sub(r"epochs=\d+", "epochs=1", block)), {})
        assert capsys.readouterr().out


def test_the_options_file_trains(workspace, cli):
    Path("options.toml").write_text(blocks(ROOT / "docs/training.md", "toml")[0])
    assert cli("train", "--config", "options.toml", *SMALL["train"])[0] == 0


def test_the_ci_step_fails_the_job_and_leaves_its_summary(workspace):
    step = re.search(r"run: \|\n((?: {10}.*\n)+)", blocks(ROOT / "docs/ci.md", "yaml")[0])[1]
    script = step.replace(
        "edgeproof audit", shlex.join([sys.executable, "-m", "edgeproof.cli", "audit", *SMALL["audit"]])
    )
    done = subprocess.run(
        ["bash", "-e", "-c", script], env=os.environ | {"GITHUB_STEP_SUMMARY": "step.md"}, check=False
    )
    assert (done.returncode, "INCONCLUSIVE" in Path("step.md").read_text()) == (3, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
