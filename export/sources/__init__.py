"""What a bundle is made from: one of our checkpoints, or anyone's ONNX file or PyTorch model."""

from collections.abc import Sequence

from ...datasets import Dataset
from ...graph import GivenModel, Preprocessing, as_path, is_third_party, read_original
from ...runtime.errors import InputError
from ..targets import Target
from .checkpoint import CheckpointSource, PathChoice
from .onnx_file import FileSource
from .source import Source

MAX_MASKS = 64


def open_source(
    model: GivenModel,
    given: Preprocessing,
    dataset: Dataset | None,
    targets: Sequence[Target],
    paths: PathChoice = "fixed",
    path_seed: int = 0,
) -> Source:
    if path_seed < 0:
        raise InputError(f"the path seed must not be negative, and is {path_seed}")
    if paths not in ("fixed", "random", *range(1, MAX_MASKS + 1)):
        raise InputError(f"--paths is fixed, random, or a number from 1 to {MAX_MASKS}, not {paths!r}")
    file = as_path(model)
    if is_third_party(model):
        source = FileSource(read_original(model, given, dataset.train if dataset else None), dataset)
    elif (file / "config.json").is_file():
        raise InputError(f"{file} holds a model of transformers or of timm: give it as hf:{file} or timm:{file}")
    elif given:
        raise InputError(f"{file} is a checkpoint, which holds its own preprocessing and class names")
    else:
        source = CheckpointSource(file, targets, paths, path_seed)
    if paths != "fixed" and source.paths is None:
        raise InputError(f"--paths is for a checkpoint of a model that draws paths, and {file} is not one")
    return source
