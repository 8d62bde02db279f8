"""The loader for models of transformers, given as `hf:NAME`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ...datasets import Classes
from ...runtime.errors import InputError, reading
from ...runtime.words import first_few
from .from_timm import load_timm
from .hub import CONFIG_FILE, WEIGHTS_FILE, fetched, import_library, model_folder
from .published import Published

_PROCESSOR_FILE = "preprocessor_config.json"
_USUAL_CROP = 224 / 256


def load_transformers(name: str) -> Published:
    transformers = import_library("transformers")
    with reading(name, "a model's configuration"):
        stated = json.loads(fetched(name, CONFIG_FILE).read_bytes())
        if "pretrained_cfg" in stated:  # The hub holds timm's models too.
            return load_timm(name)
    folder, called = model_folder(name, [_PROCESSOR_FILE])
    with reading(name, "an image classifier of transformers"), _quiet(transformers.logging):
        module = _module(transformers, name, folder, stated)
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        lengths = [length for length in dict(processor.size).values() if length]
        shares = (1, getattr(processor, "crop_pct", None) or _USUAL_CROP)
        labels = [str(module.config.id2label[index]) for index in range(module.config.num_labels)]
    return Published(
        called,
        module,
        None if labels[0] == "LABEL_0" else Classes(tuple(labels)),
        getattr(module.config, "num_channels", 3),
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0].numpy(),
        [int(length / share) for length in lengths for share in shares],
        "transformers",
        "sigmoid" if module.config.problem_type == "multi_label_classification" else None,
    )


def _module(transformers: Any, name: str, folder: Path, stated: dict[str, Any]) -> Any:
    """The library is handed the tensors and told how to compute attention, so it looks for no files and no kernels."""
    if stated.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name} is of the type {stated.get('model_type')!r}, which this transformers does not have, and code "
            f"that comes with a model is never run: load it yourself, and give the module in Python"
        )
    if "quantization_config" in stated:
        raise InputError(f"{name} is already quantized: give its original")
    config = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(
        {key: value for key, value in stated.items() if "implementation" not in key}
    )
    if not (kinds := transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)):
        raise InputError(f"{name} is a {config.model_type} model, and not an image classifier")
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)  # DeiT has one with a teacher's head, and one without.
    kind = next((kind for kind in kinds if kind.__name__ in (config.architectures or ())), kinds[0])
    module, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=load_file(folder / WEIGHTS_FILE),
        attn_implementation="eager",
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is no trained classifier: it has no weights for {first_few(missing)}")
    return module


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
