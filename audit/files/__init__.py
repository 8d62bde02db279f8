"""Anyone's ONNX classifier, as it is: reading the file, feeding it images, running it, and its twin."""

from .classes import class_names, read_class_names
from .engine import FileEngine
from .interface import Interface, Preprocessing
from .onnx_file import OnnxFile
from .twin import FileTwin

__all__ = ["FileEngine", "FileTwin", "Interface", "OnnxFile", "Preprocessing", "class_names", "read_class_names"]
