"""The twin of a third-party file."""

import torch
from torch import Tensor

from ...runtime.errors import describe
from ...runtime.manifest import EulerPath
from ...runtime.probes import probe_images
from ..twin import Twin, UnsupportedError
from .interface import Interface
from .onnx_file import OnnxFile


class FileTwin(Twin):
    """Takes images in [0, 1], and is tried on a few as it is made."""

    def __init__(self, file: OnnxFile, interface: Interface, *, alone: bool) -> None:
        self._interface = interface
        try:
            super().__init__(file.model, file.path.name, output=interface.output, batch=interface.batch, alone=alone)
            self.output(torch.from_numpy(probe_images(interface.shape)).to(self.device))
        except (RuntimeError, IndexError) as error:
            raise UnsupportedError(f"cannot take gradients through {file.path.name}: {describe(error)}") from error

    def _inputs(self, images: Tensor, path: EulerPath | None) -> dict[str, Tensor]:
        return {self._interface.input: self._interface.feed(images)}
