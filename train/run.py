"""From a data set to a checkpoint."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from ..datasets import Fingerprints, Split, load_dataset
from ..runtime.errors import InputError, RequirementError, describe
from ..runtime.progress import Progress, silent
from ..runtime.schema import InputShape
from .checkpoint import Checkpoint, CheckpointInfo, check_destination, save_checkpoint
from .loop import accuracy, as_input, fit
from .models import build_model
from .recipes import Recipe, find_preset

# Both models were designed for thumbnails, and a full-size photo would take them hours an epoch.
_LARGEST_NATIVE_SIDE = 96
_DEFAULT_SIDE = 32


@dataclass(frozen=True)
class TrainResult:
    checkpoint: Path
    info: CheckpointInfo
    parameters: int
    device: str
    seconds: float
    test_images: int
    test_accuracy: float | None
    """None when the data was too small to hold any image out."""


def train(
    model: str,
    *,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    preset: str = "small",
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    augment: bool = True,
    size: int | None = None,
    seed: int = 0,
    device: str | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> TrainResult:
    """Train "apode" or "dcc-ecnn" and write its checkpoint. Options left at None follow the preset."""
    start, out = time.perf_counter(), Path(out)
    chosen, where = find_preset(model, preset), _find_device(device)
    check_destination(out, force=force)
    dataset = load_dataset(data).with_test_split(seed)
    if len(np.unique(dataset.train.labels)) < 2:
        raise InputError(f"{data} has training images of only one class, and a classifier needs two")
    overrides = {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "augmentation": None if augment else "none",
    }
    try:
        given = {name: value for name, value in overrides.items() if value is not None}
        recipe = Recipe.model_validate(chosen.recipe_for(len(dataset.train)).model_dump() | given)
        shape = _input_shape(dataset.train, size)
    except ValidationError as error:
        raise InputError(describe(error)) from error
    info = CheckpointInfo(
        model=chosen.config,
        input=shape,
        classes=dataset.classes,
        training=dataset.use(len(dataset.train)),
        recipe=recipe,
        seed=seed,
    )

    # Weights, dropout and APODE's paths draw on torch's global generator, which the caller gets back unchanged.
    with torch.random.fork_rng(devices=[where] if where.type == "cuda" else []):
        torch.manual_seed(seed)
        network = build_model(info.model, shape, len(info.classes))
        network.to(where, memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
        pixels, labels = _tensors(dataset.train, shape, where)
        # Decoded before training, so that a broken test image cannot cost a finished run.
        test = _tensors(dataset.test, shape, where) if dataset.test else None
        network.normalize.fit(as_input(pixels[dataset.train.order(seed)[:1000].tolist()]))
        fit(network, pixels, labels, recipe, seed=seed, progress=progress)
        fingerprints = Fingerprints()
        fingerprints.add(pixels.cpu().numpy())
        save_checkpoint(Checkpoint(info, network, fingerprints), out, force=force)
        test_accuracy = accuracy(network, *test) if test else None

    return TrainResult(
        checkpoint=out,
        info=info,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        device=str(where),
        seconds=time.perf_counter() - start,
        test_images=len(dataset.test or ()),
        test_accuracy=test_accuracy,
    )


def _find_device(name: str | None) -> torch.device:
    if name not in (None, "cpu", "cuda"):
        raise InputError(f"there is no device {name!r}; choose from: cpu, cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise RequirementError("CUDA was asked for, but this PyTorch finds no GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def _input_shape(split: Split, size: int | None) -> InputShape:
    shapes = split.native_shapes()
    (height, width), *other_sizes = {shape[:2] for shape in shapes}
    if size is not None:
        height = width = size
    elif other_sizes or max(height, width) > _LARGEST_NATIVE_SIDE:
        height = width = _DEFAULT_SIDE
    return InputShape(channels=1 if all(shape[2] == 1 for shape in shapes) else 3, height=height, width=width)


def _tensors(split: Split, shape: InputShape, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.tensor(split.pixels(shape), device=device), torch.tensor(split.labels, device=device)
