"""A training run's options, from arguments and from a TOML file."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from ..datasets import NAMES
from ..runtime.errors import InputError, describe, reading
from ..runtime.words import fraction
from .models import ModelConfig
from .presets import Preset
from .recipes import Augmentation, Method, Optimizer, Recipe, Schedule

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pyright: ignore[reportMissingImports]

_LARGEST_FILE = 2**20


@with_config(ConfigDict(extra="forbid"))
class TrainOptions(TypedDict, total=False):
    """The arguments of `train`, which are also the keys of its TOML file. What is left out follows the preset."""

    data: str | os.PathLike[str]
    out: str | os.PathLike[str]
    preset: str
    architecture: dict[str, Any]
    size: int
    validation: Annotated[int, Field(ge=0)]
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    device: Literal["cpu", "cuda"]
    precision: Literal["fp32", "bf16"]
    channels_last: bool
    # The fields of `Recipe`.
    epochs: int
    batch_size: int
    optimizer: Optimizer
    learning_rate: float
    schedule: Schedule
    weight_decay: float
    label_smoothing: float
    augmentation: Augmentation
    adversarial: float | str
    method: Method
    attack_steps: int
    beta: float


def gather(model: str | None, file: Path | None, given: TrainOptions) -> tuple[str, TrainOptions]:
    """Return the model's name and the checked options. An argument wins over the file."""
    saved = _read(file) if file else {}
    name = saved.pop("model", None)
    earlier, later = _checked(saved, file), _checked(given, None)
    architecture = earlier.get("architecture", {}) | later.get("architecture", {})
    options = cast(TrainOptions, {**earlier, **later, "architecture": architecture})
    for key, value in {"a model": model or name, "--data": options.get("data"), "--out": options.get("out")}.items():
        if value is None:
            raise InputError(f"training needs {key}, on the command line or in the --config file")
    if "adversarial" in options:
        eps = options["adversarial"] = fraction("adversarial", str(options["adversarial"]))
        if 1 <= eps < 255:
            raise InputError(f"--adversarial is a share of the pixel range, and is {eps:g}; did you mean {eps:g}/255?")
    elif idle := [key for key in ("method", "attack_steps", "beta") if key in options]:
        raise InputError(f"{idle[0]} is an option of adversarial training: give --adversarial EPS too")
    return str(model or name), options


def configure(preset: Preset, options: TrainOptions) -> ModelConfig:
    changes = options.get("architecture", {})
    if "name" in changes:
        raise InputError("architecture.name cannot be set: it is the model's")
    try:
        return preset.config.model_validate(preset.config.model_dump() | changes)
    except ValidationError as error:
        raise InputError(f"{preset.config.name}'s architecture: {describe(error)}") from error


def recipe_for(preset: Preset, options: TrainOptions, images: int) -> Recipe:
    changes = {key: value for key, value in options.items() if key in Recipe.model_fields}
    try:
        return Recipe.model_validate(preset.recipe_for(images).model_dump() | changes)
    except ValidationError as error:
        raise InputError(describe(error)) from error


def _checked(options: Any, file: Path | None) -> TrainOptions:
    present = {key: value for key, value in options.items() if value is not None}
    try:
        return TypeAdapter(TrainOptions).validate_python(present, strict=file is not None)
    except ValidationError as error:
        raise InputError(f"{file}: {describe(error)}" if file else describe(error)) from error


def _read(file: Path) -> dict[str, Any]:
    """Paths in the file are relative to its folder."""
    with reading(file, "a UTF-8 TOML file"):
        if file.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{file} is larger than an options file may be: the limit is 1 MiB")
        saved = tomllib.loads(file.read_text("utf-8-sig"))
    for key in ("data", "out"):
        if isinstance(value := saved.get(key), str):
            path = file.parent / os.path.expanduser(value)  # noqa: PTH111 (Path's raises.)
            saved[key] = value if key == "data" and value in NAMES and not path.exists() else path
    return saved
