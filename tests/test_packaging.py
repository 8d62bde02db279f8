import ast
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_BASE = {"runtime", "datasets", "perturb"}
MAY_IMPORT = {
    "runtime": set(),
    "perturb": set(),
    "datasets": {"runtime"},
    "graph": _BASE,
    "compress": {*_BASE, "graph"},
    "train": {*_BASE, "graph", "compress"},
    "audit": {*_BASE, "graph", "train"},
    "export": {*_BASE, "graph", "compress", "train", "audit"},
    "cli": {*_BASE, "graph", "train", "audit", "export"},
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


def test_a_docker_build_is_sent_every_folder():
    assert {f"!{folder}" for folder in MAY_IMPORT} <= set((ROOT / ".dockerignore").read_text().split())


def imports(folder):
    """The full name of everything that a folder imports."""
    for file in (ROOT / folder).rglob("*.py"):
        package = ".".join(["edgeproof", *file.relative_to(ROOT).parts[:-1]])
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    names = [name.split(".") for name in imports(folder)]
    assert {name[1] for name in names if name[0] == "edgeproof"} <= {folder, *MAY_IMPORT[folder]}
    if folder in ("runtime", "datasets"):
        assert not {"torch", "onnx", "onnx_ir"} & {name[0] for name in names}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_other_folders_are_used_by_their_public_names(folder):
    """Those in the `__all__` of a package, or of a module of the runtime, which imports nothing until it is needed."""
    for name in imports(folder):
        if name.startswith("edgeproof.") and name.split(".")[1] != folder:
            module = import_module(name.rpartition(".")[0])
            assert name.rpartition(".")[2] in getattr(module, "__all__", ()), name
            assert hasattr(module, "__path__") or name.startswith("edgeproof.runtime."), name


def test_no_two_public_classes_share_a_name():
    files = (file for folder in MAY_IMPORT for file in (ROOT / folder).rglob("*.py"))
    names = Counter(
        node.name for file in files for node in ast.parse(file.read_text()).body if type(node) is ast.ClassDef
    )
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_help_imports_nothing_heavy():
    program = "import sys; from edgeproof.cli import main; main(['--help']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    assert not {"torch", "onnx", "onnxruntime", "numpy", "pydantic", "starlette"} & set(modules)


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
