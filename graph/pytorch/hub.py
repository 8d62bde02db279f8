"""The files of a published model, from a folder or from the Hugging Face hub, and the libraries that read them."""

import os
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ...runtime.errors import InputError, RequirementError, check_downloaded, describe, missing_extra
from ..files import check_size

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

_DETECTION_OPERATORS = ("torchvision::nms", "torchvision::qnms")


def import_library(name: str) -> Any:
    """Import the library that reads a published model. Each library has an extra of its own name."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        if find_spec(name) and find_spec("torchvision"):
            _import_torchvision()
        return import_module(name)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or name, name) from error
    except (ImportError, RuntimeError, OSError) as error:
        raise RequirementError(f"{name} is installed, but cannot be imported: {describe(error)}") from error


def _import_torchvision() -> None:
    """Beside a torch that has no CUDA, PyPI's torchvision lacks operators that it insists on and no classifier uses."""
    try:
        import_module("torchvision")
    except RuntimeError as error:
        if _DETECTION_OPERATORS[0] not in str(error):
            raise
        for operator in _DETECTION_OPERATORS:
            torch.library.define(operator, "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        import_module("torchvision")


def local_folder(name: str) -> Path | None:
    """Return the folder called `name`, or None for a name on the hub. A folder that exists wins over the hub."""
    if not name:
        raise InputError("a model's name or folder must follow the colon")
    if (path := Path(name).expanduser()).is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is a file: give the folder that holds the model's {CONFIG_FILE}")
    if path.is_absolute() or name.startswith((".", "~")) or len(path.parts) > 2:
        raise InputError(f"{path}: no such folder")
    return None


def model_folder(name: str, others: Sequence[str] = ()) -> tuple[Path, str]:
    """Return a folder with the configuration, the weights and the files in `others`, and what to call the model."""
    folder = fetched(name, CONFIG_FILE).parent
    *_, weights = (fetched(name, file, commit=folder.name) for file in (*others, WEIGHTS_FILE))
    check_size(weights, weights.stat().st_size)
    with weights.open("rb") as stream:
        check_downloaded(weights, stream.read(100))
    return folder, folder.resolve().name if local_folder(name) else name


def fetched(name: str, file: str, commit: str | None = None) -> Path:
    """Return the path of one of a model's files. Files are fetched singly, so that no code or pickle arrives."""
    why = " (other files of weights may be pickles, and are not opened)" * (file == WEIGHTS_FILE)
    if folder := local_folder(name):
        if not (folder / file).is_file():
            raise InputError(f"{folder} has no {file}{why}")
        return folder / file
    try:
        return Path(import_module("huggingface_hub").hf_hub_download(name, file, revision=commit))
    except Exception as error:  # Those of the hub, of its HTTP client and of the disk share no base class.
        raise InputError(
            f"{name} is no folder, and the Hugging Face hub did not give its {file}{why}: {describe(error)}"
        ) from error
