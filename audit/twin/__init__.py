"""The twin: a torch interpreter of the very ONNX graph that is being audited."""

from .interpreter import UnsupportedError
from .twin import Twin

__all__ = ["Twin", "UnsupportedError"]
