"""Run a bundle. Imports neither torch nor onnx, so it installs on a small device."""

from .bundle import Bundle
from .classifier import Classifier, Prediction, load
from .errors import EdgeproofError, InputError, RequirementError
from .schema import InputShape

__all__ = [
    "Bundle",
    "Classifier",
    "EdgeproofError",
    "InputError",
    "InputShape",
    "Prediction",
    "RequirementError",
    "load",
]
