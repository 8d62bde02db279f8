"""The twin: the very ONNX graph as a torch module, to take gradients through and to train."""

from .arithmetic import exact_arithmetic, has_bfloat16
from .program import UnsupportedError
from .twin import Saturation, Twin, twin_batch

__all__ = ["Saturation", "Twin", "UnsupportedError", "exact_arithmetic", "has_bfloat16", "twin_batch"]
