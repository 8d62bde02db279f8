"""The twin of a third-party file."""

from torch import Tensor

from ...runtime.manifest import EulerPath
from ..twin import Twin
from .interface import Interface
from .onnx_file import OnnxFile


class FileTwin(Twin):
    """Takes images in [0, 1], and feeds them as the engine does."""

    def __init__(self, file: OnnxFile, interface: Interface, *, alone: bool) -> None:
        super().__init__(file.model, file.path.name, output=interface.output, batch=interface.batch, alone=alone)
        self._interface = interface

    def _inputs(self, images: Tensor, path: EulerPath | None) -> dict[str, Tensor]:
        return {self._interface.input: self._interface.feed(images)}
