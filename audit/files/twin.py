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
    """Takes any number of images in [0, 1], and groups them as the engine does."""

    def __init__(self, file: OnnxFile, interface: Interface, *, alone: bool) -> None:
        self._interface, self._alone = interface, alone
        try:
            super().__init__(file.model, file.path.name, output=interface.output)
            self.output(torch.from_numpy(probe_images(interface.shape)).to(self.device))
        except (RuntimeError, IndexError) as error:
            raise UnsupportedError(f"cannot take gradients through {file.path.name}: {describe(error)}") from error

    def _run(self, images: Tensor, path: EulerPath | None, wanted: str, relaxed: bool) -> Tensor:
        def run(group: Tensor) -> Tensor:
            inputs = {self._interface.input: self._interface.feed(group)}
            return self._program.run(inputs, wanted, relaxed=relaxed).reshape(len(group), -1)

        size = self._interface.batch or 1
        if self._alone:
            return torch.vmap(run)(images[:, None].expand(-1, size, -1, -1, -1))[:, 0]
        if self._interface.batch is None:
            return run(images)
        rows = torch.arange(len(images) + -len(images) % size) % len(images)
        return torch.vmap(run)(images[rows.view(-1, size)]).flatten(0, 1)[: len(images)]
