"""What an ONNX file says of itself: its class names, and how images are prepared for it."""

import json
import re
from contextlib import suppress

import onnx_ir as ir

from ..datasets import Classes, parse_classes
from ..runtime.schema import Activation, InputShape

_CLASSES, _IDS, _PREPROCESSING, _ACTIVATION = "classes", "class_ids", "preprocessing", "activation"
_CLASS_KEYS = (_CLASSES, "names", "class_names", "labels", "id2label")
# Other tools use these keys too, for anything. These are what reading such a text as a literal can raise.
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def described(
    model: ir.Model, classes: Classes | None, shape: InputShape, activation: Activation | None = None
) -> ir.Model:
    """Copy a model, with these facts as its metadata, each value in JSON."""
    model = model.clone()
    facts = {_CLASSES: classes and classes.names, _IDS: classes and classes.ids}
    facts |= {_PREPROCESSING: shape.model_dump(mode="json"), _ACTIVATION: activation}
    model.metadata_props.update({key: json.dumps(fact) for key, fact in facts.items() if fact})
    return model


def with_class_names(model: ir.Model, names: list[str]) -> None:
    model.metadata_props[_CLASSES] = json.dumps(names)


def recorded_classes(model: ir.Model) -> Classes | None:
    for key in _CLASS_KEYS:
        with suppress(*_UNREADABLE):
            found = parse_classes(model.metadata_props.get(key, ""))
            ids = parse_classes(model.metadata_props[_IDS]).names if _IDS in model.metadata_props else found.ids
            return Classes(found.names, ids if len(ids) == len(found.names) else ())
    return None


def recorded_shape(model: ir.Model) -> InputShape | None:
    with suppress(ValueError):
        return InputShape.model_validate_json(model.metadata_props.get(_PREPROCESSING, ""))


def recorded_activation(model: ir.Model) -> Activation:
    return "sigmoid" if model.metadata_props.get(_ACTIVATION) == json.dumps("sigmoid") else "softmax"


def is_from_a_bundle(model: ir.Model) -> bool:
    """Tell whether a file is a bundle's graph, or was made from one, and so normalises its images inside."""
    return {_PREPROCESSING, _ACTIVATION} <= model.metadata_props.keys()


def recorded_side(model: ir.Model) -> int | None:
    """Read the side of the square images on which Ultralytics trained the model."""
    match = re.fullmatch(r"\[(\d{1,4}), *\1\]", model.metadata_props.get("imgsz", ""))
    return int(match[1]) if match else None
