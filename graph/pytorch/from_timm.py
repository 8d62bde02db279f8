"""The loader for models given as `timm:NAME`."""

import math
from difflib import get_close_matches
from typing import Any

from ...datasets import Classes
from ...runtime.errors import InputError, reading
from .hub import import_library, local_folder, model_folder
from .published import Published


def load_timm(name: str) -> Published:
    timm = import_library("timm")
    on_hub = local_folder(name) is None and "/" not in name
    folder, called = model_folder(_repository(timm, name) if on_hub else name)
    with reading(name, "a timm model (one of transformers takes hf:)"):
        module = timm.create_model(f"local-dir:{folder}", pretrained=True, exportable=True)
        if not module.num_classes:
            raise InputError(f"{name} gives features, and has no classifier")
        config = timm.data.resolve_model_data_config(module)
        transform, (channels, *size) = timm.data.create_transform(**config), config["input_size"]
        sides = [math.floor(side / config["crop_pct"]) for side in size]
        classes = _classes(timm, module)
    return Published(
        called.removeprefix("timm/"), module, classes, channels, lambda x: transform(x).numpy(), sides, "torchvision"
    )


def _repository(timm: Any, name: str) -> str:
    """A name with no tag stands for the architecture's default weights."""
    if name not in (known := timm.list_pretrained()) and not any(each.startswith(f"{name}.") for each in known):
        close = get_close_matches(name, known)
        raise InputError(f"timm has no trained model {name!r}" + f"; is it {' or '.join(close)}?" * bool(close))
    return timm.get_pretrained_cfg(name).hf_hub_id or f"timm/{name}"


def _classes(timm: Any, module: Any) -> Classes | None:
    """A configuration with no names means ImageNet's, if it has as many classes."""
    config = module.pretrained_cfg
    if labels := config.get("label_names"):
        keys = tuple(
            str(labels[str(index)] if isinstance(labels, dict) else labels[index]) for index in range(len(labels))
        )
        meanings = config.get("label_descriptions")
        return Classes(tuple(meanings[key] for key in keys), keys) if isinstance(meanings, dict) else Classes(keys)
    if subset := timm.data.infer_imagenet_subset(module):
        imagenet = timm.data.ImageNetInfo(subset)
        return Classes(tuple(imagenet.label_descriptions()), tuple(imagenet.label_names()))
    return None
