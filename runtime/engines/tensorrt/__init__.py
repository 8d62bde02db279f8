"""The `tensorrt` backend, for TensorRT 10.3 to 11 and for TensorRT-RTX."""

from .engine import TensorRtEngine

__all__ = ["TensorRtEngine"]
