"""Run a bundle. Imports neither torch nor onnx, so it installs on a small device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import EdgeproofError, InputError, LinkError, RequirementError

if TYPE_CHECKING:
    from .bundle import Bundle
    from .classifier import Classifier, Prediction, load
    from .schema import InputShape

__all__ = [
    "Bundle", "Classifier", "EdgeproofError", "InputError", "InputShape", "LinkError", "Prediction", "RequirementError",
    "load",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """These are imported on first use: NumPy and Pydantic would double the time that `edgeproof --help` takes."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        import_module({"Bundle": ".bundle", "InputShape": ".schema"}.get(name, ".classifier"), __name__), name
    )
