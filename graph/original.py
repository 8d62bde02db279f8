"""Whatever may be given as a third-party model: an ONNX file, a PyTorch module, or the name of a published one."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from torch import nn

from ..datasets import Split
from ..runtime.bundle import MANIFEST_FILE
from ..runtime.errors import InputError
from .files import OnnxFile
from .metadata import is_from_a_bundle, recorded_shape
from .preprocessing import PIXEL_OPTIONS, Preprocessing, without_pixel_options
from .pytorch.exporting import Exported, module_shape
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
    error: Callable[..., float] = lambda images, feed: 0.0
    """How far the file's answers are from those of the module that it was exported from."""
    notes: tuple[str, ...] = ()
    normalises: bool = False
    """Whether it takes images as a bundle's graphs do, and normalises them inside."""


def is_third_party(model: GivenModel) -> bool:
    is_file = (path := as_path(model)).suffix.lower() == ".onnx" and not path.is_dir()
    return is_file or isinstance(model, nn.Module) or bool(_library(model))


def as_path(model: GivenModel) -> Path:
    """Give a model's path. A module has none, and gets its class's name."""
    if not isinstance(model, (str, os.PathLike, nn.Module)):
        raise InputError(f"a model is a path, a name or a torch.nn.Module, not a {type(model).__name__}")
    return Path(type(model).__name__ if isinstance(model, nn.Module) else model)


def read_original(model: GivenModel, given: Preprocessing, data: Split | None) -> Original:
    """Read or export a third-party model. `data` gives the size of the images where nothing else does."""
    if isinstance(model, nn.Module):
        exported = Exported(model, as_path(model), module_shape(model, given, data), given)
        notes = ["the module is fed images in [0, 1]: give mean and std if it was trained on normalised ones"]
        return Original(type(model).__name__, exported.file, given, exported.error, tuple(notes * ("std" not in given)))
    if library := _library(model):
        published = _LIBRARIES[library](_as_typed(model).partition(":")[2])
        shape, given = published.described(given)
        name = Path(f"{library}:{published.name}")
        exported = Exported(published.module, name, shape, given, published.classes, published.activation)
        return Original(name.as_posix(), exported.file, given, exported.error)
    file = OnnxFile.read(path := Path(model))
    in_a_bundle = file.model.producer_name == "edgeproof" and path.with_name(MANIFEST_FILE).is_file()
    if not (in_a_bundle or is_from_a_bundle(file.model)):
        return Original(path.name, file, given)
    return _fed_as_it_says(Original(path.name, file, without_pixel_options(given), normalises=True), given)


def read_pair(reference: GivenModel, candidate: GivenModel, given: Preprocessing, data: Split) -> list[Original]:
    """Read two models that share their options. If only one says how it is fed, the options describe the other."""
    models, published = (reference, candidate), [bool(_library(each)) for each in (reference, candidate)]
    found = {side: read_original(models[side], given, data) for side in (0, 1) if not published[side]}
    silent = any(not each.normalises for each in found.values())
    for side in (side for side in (0, 1) if published[side]):
        own = read_original(models[side], without_pixel_options(given) if silent else given, data)
        found[side] = _fed_as_it_says(own, given) if silent else own
    if published[0] and silent and not recorded_shape(found[1].file.model):
        # Another tool's export of a published model is fed as that is.
        found[1] = replace(found[1], given=found[0].given | given)
    return [found[0], found[1]]


def _fed_as_it_says(original: Original, given: Preprocessing) -> Original:
    ignored = ", ".join(f"--{name}" for name in PIXEL_OPTIONS if name in given)
    note = f"{original.name} says how it is fed, so these options were not applied to it: {ignored}"
    return replace(original, notes=(note,) * bool(ignored))


def _library(model: GivenModel) -> str | None:
    prefix, colon, _ = _as_typed(model).partition(":")
    return prefix if colon and prefix in _LIBRARIES else None


def _as_typed(model: GivenModel) -> str:
    """Spell a model's name as it was written. A path on Windows has turned the slash of `hf:org/name` round."""
    if isinstance(model, str):
        return model
    return (model if isinstance(model, PurePath) else as_path(model)).as_posix()
