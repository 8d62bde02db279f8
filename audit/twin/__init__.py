"""The twin: a torch interpreter of the very ONNX graph that is being audited."""

from .interpreter import Twin

__all__ = ["Twin"]
