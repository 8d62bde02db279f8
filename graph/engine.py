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

_WITH_ROUND = 11
"""The first opset that has Round, and whose Clip takes its limits as inputs."""


class FileEngine(Engine):
    """The very file, on ONNX Runtime's CPU provider."""

    def __init__(self, file: OnnxFile, interface: Interface) -> None:
        self._interface, shape = interface, interface.shape
        self.min_batch = interface.batch or 1
        self.max_batch = 1 if interface.alone else interface.batch or largest_batch(shape.height, shape.width)
        with reading(file.path, "a classifier that ONNX Runtime can run"):
            self._session = open_session(file.content)
            self.classes = self._run_batch(np.resize(probe_images(shape), (self.min_batch, *shape.chw)), None).shape[1]

    @property
    def runs_on(self) -> EngineIdentity:
        return CpuEngine.identity()

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        values = self._interface.feed(torch.from_numpy(images)).numpy().astype(self._interface.dtype, "C", copy=False)
        (scores,) = self._session.run([self._interface.output], {self._interface.input: values})
        return scores.reshape(len(images), -1).astype(np.float32)


def open_file(file: OnnxFile, interface: Interface, backend: type[Backend], classes: int) -> Engine:
    """Load a file that has so many `classes` on a backend, here or on a device."""
    if backend is CpuEngine:
        return FileEngine(file, interface)
    with reading(file.path, f"a classifier that the {backend.name} backend can run"):
        engine, shape = backend(_with_a_bundles_ends(file, interface, classes)), interface.shape
        engine.run(probe_images(shape))
    return engine


def _with_a_bundles_ends(file: OnnxFile, interface: Interface, classes: int) -> bytes:
    """Give the file the input and output that a backend knows, with the operators that feed it in front."""
    graph, batch = (model := file.model.clone()).graph, interface.batch or (1 if interface.alone else "batch")
    (x,), scores = graph.inputs, next(value for value in graph.outputs if value.name == interface.output)
    for name, value in ir.convenience.create_value_mapping(graph).items():
        if name in ("images", "logits"):
            value.name = f"{name} of the file"
    graph.inputs[0] = images = ir.val("images", ir.DataType.FLOAT, [batch, *interface.shape.chw])
    new = Builder(graph, graph[0])
    for name, constants, attributes in interface.operators:
        images = new.add(name, images, *constants, **attributes)
    if interface.dtype.kind != "f":
        low, high = float(np.iinfo(interface.dtype).min), float(np.iinfo(interface.dtype).max)
        if model.opset_imports[""] < _WITH_ROUND:
            images = new.add("Clip", new.add("Floor", new.add("Add", images, np.float32(0.5))), min=low, max=high)
        else:
            images = new.add("Clip", new.add("Round", images), np.float32(low), np.float32(high))
    x.replace_all_uses_with(new.add("Cast", new.add("Reshape", images, np.array(interface.dims)), to=x.dtype))
    new = Builder(graph)
    logits = new.add("Reshape", new.add("Cast", scores, to=ir.DataType.FLOAT), np.array([-1, classes]))
    logits.name, logits.dtype, logits.shape = "logits", ir.DataType.FLOAT, ir.Shape([batch, classes])
    graph.outputs.clear()
    graph.outputs.append(logits)
    return to_bytes(model)
