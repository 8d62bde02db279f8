"""Turn a checkpoint or an ONNX file into a bundle of checked ONNX graphs."""

from .lint import lint_for_tensorrt
from .parity import ExportError
from .run import ExportedVariant, ExportResult, export

__all__ = ["ExportError", "ExportResult", "ExportedVariant", "export", "lint_for_tensorrt"]
