"""Turn a checkpoint or an ONNX file into a bundle of checked ONNX graphs."""

from .lint import lint_for_tensorrt
from .parity import ExportError
from .run import ExportedVariant, ExportResult, export
from .shipping import ShipResult, ship

__all__ = ["ExportError", "ExportResult", "ExportedVariant", "ShipResult", "export", "lint_for_tensorrt", "ship"]
