"""Whatever may be given as a third-party model: an ONNX file, a PyTorch module, or the name of a published one."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from ..datasets import Split
from ..runtime.errors import InputError
from ..runtime.images import Batch
from .files import OnnxFile
from .preprocessing import Preprocessing
from .pytorch.exporting import Exported, Feed, module_shape
from .pytorch.from_timm import load_timm
from .pytorch.from_transformers import load_transformers

GivenModel = str | os.PathLike[str] | nn.Module

_LIBRARIES = {"timm": load_timm, "hf": load_transformers}


@dataclass(frozen=True)
class Original:
    name: str
    file: OnnxFile
    given: Preprocessing
    """What the user said of it, over what its own configuration says."""
    error: Callable[[Batch, Feed], float] = lambda images, feed: 0.0
    """How far the file's answers are from those of the module that it was exported from."""
    notes: tuple[str, ...] = ()


def is_third_party(model: GivenModel) -> bool:
    is_file = (path := as_path(model)).suffix.lower() == ".onnx" and not path.is_dir()
    return is_file or isinstance(model, nn.Module) or bool(_library(path))


def as_path(model: GivenModel) -> Path:
    """A module has no path, and gets its class's name."""
    if not isinstance(model, (str, os.PathLike, nn.Module)):
        raise InputError(f"a model is a path, a name or a torch.nn.Module, not a {type(model).__name__}")
    return Path(type(model).__name__ if isinstance(model, nn.Module) else model)


def read_original(model: GivenModel, given: Preprocessing, data: Split | None) -> Original:
    """`data` gives the size of the images where nothing else does."""
    if isinstance(model, nn.Module):
        exported = Exported(model, as_path(model), module_shape(model, given, data), given)
        notes = ["the module is fed images in [0, 1]: give mean and std if it was trained on normalised ones"]
        return Original(type(model).__name__, exported.file, given, exported.error, tuple(notes * ("std" not in given)))
    if library := _library(model):
        published = _LIBRARIES[library](str(model).partition(":")[2])
        shape, given = published.described(given)
        name = Path(f"{library}:{published.name}")
        exported = Exported(published.module, name, shape, given, published.classes, published.activation)
        return Original(name.as_posix(), exported.file, given, exported.error)
    return Original(Path(model).name, OnnxFile.read(Path(model)), given)


def _library(model: str | os.PathLike[str]) -> str | None:
    prefix, colon, _ = str(model).partition(":")
    return prefix if colon and prefix in _LIBRARIES else None
