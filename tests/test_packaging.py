import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "runtime": set(),
    "perturb": set(),
    "datasets": {"runtime"},
    "train": {"runtime", "datasets", "perturb"},
    "audit": {"runtime", "datasets", "perturb"},
    "export": {"runtime", "datasets", "perturb", "train", "audit"},
    "cli": {"runtime", "datasets", "perturb", "train", "audit", "export"},
}


def test_the_wheel_holds_every_module_and_the_sample(tmp_path):
    source = tmp_path / "source"
    for folder in MAY_IMPORT:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"edgeproof/{file.relative_to(source).as_posix()}" for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    imported = {
        node.module.partition(".")[0]
        for file in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.level == len(file.relative_to(ROOT).parts)
    }
    assert imported <= MAY_IMPORT[folder]


def test_prediction_and_data_sets_import_neither_torch_nor_onnx(bundles, tmp_path):
    program = f"""
import sys
from PIL import Image
from edgeproof.cli import main
from edgeproof.datasets import SAMPLE, load_dataset
Image.fromarray(load_dataset(SAMPLE).test.items[0, ..., 0]).save("image.png")
assert main(["predict", {str(bundles["apode"])!r}, "image.png"]) == 0
assert not {{"torch", "onnx", "safetensors"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
