"""Turn a checkpoint or an ONNX file into a bundle of checked ONNX graphs."""

from .parity import ExportError
from .run import ExportedVariant, ExportResult, export

__all__ = ["ExportError", "ExportResult", "ExportedVariant", "export"]
