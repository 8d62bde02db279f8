"""A third-party file on any backend, with its layers unchanged, behind the interface of a bundle's engine."""

import numpy as np
import onnx_ir as ir
import torch

from ..runtime.engines import Backend, CpuEngine, Engine, EngineIdentity, Logits, largest_batch, open_session
from ..runtime.errors import reading
from ..runtime.images import Batch
from ..runtime.paths import EulerPath
from ..runtime.probes import probe_images
from .build import Builder
from .files import OnnxFile, to_bytes
from .interface import Interface


class FileEngine(Engine):
    """ONNX Runtime's CPU provider runs the very file. Another backend needs the number of `classes`."""

    def __init__(
        self, file: OnnxFile, interface: Interface, backend: type[Backend] = CpuEngine, classes: int = 0
    ) -> None:
        self._interface, self._backend, shape = interface, backend, interface.shape
        self.min_batch = interface.batch or 1
        self.max_batch = 1 if interface.alone else interface.batch or largest_batch(shape.height, shape.width)
        runner = "ONNX Runtime" if backend is CpuEngine else f"the {backend.name} backend"
        with reading(file.path, f"a classifier that {runner} can run"):
            self._session = open_session(file.content) if backend is CpuEngine else None
            self._elsewhere = None if self._session else backend(_with_a_bundles_ends(file, interface, classes))
            self.classes = self._run_batch(np.resize(probe_images(shape), (self.min_batch, *shape.chw)), None).shape[1]

    @property
    def runs_on(self) -> EngineIdentity:
        return self._backend.identity()

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        values = self._interface.feed(torch.from_numpy(images)).numpy().astype(self._interface.dtype, "C", copy=False)
        if self._elsewhere:
            return self._elsewhere.run(values.astype(np.float32, copy=False).reshape(images.shape))
        assert self._session is not None
        (scores,) = self._session.run([self._interface.output], {self._interface.input: values})
        return scores.reshape(len(images), -1).astype(np.float32)


def _with_a_bundles_ends(file: OnnxFile, interface: Interface, classes: int) -> bytes:
    """Give the file the input and output that a backend knows. It takes its own values, in the shape of images."""
    graph, batch = (model := file.model.clone()).graph, interface.batch or (1 if interface.alone else "batch")
    (x,), scores = graph.inputs, next(value for value in graph.outputs if value.name == interface.output)
    for name, value in ir.convenience.create_value_mapping(graph).items():
        if name in ("images", "logits"):
            value.name = f"{name} of the file"
    graph.inputs[0] = images = ir.val("images", ir.DataType.FLOAT, [batch, *interface.shape.chw])
    new = Builder(graph, graph[0])
    x.replace_all_uses_with(new.add("Cast", new.add("Reshape", images, np.array(interface.dims)), to=x.dtype))
    new = Builder(graph)
    logits = new.add("Reshape", new.add("Cast", scores, to=ir.DataType.FLOAT), np.array([-1, classes]))
    logits.name, logits.dtype, logits.shape = "logits", ir.DataType.FLOAT, ir.Shape([batch, classes])
    graph.outputs.clear()
    graph.outputs.append(logits)
    return to_bytes(model)
