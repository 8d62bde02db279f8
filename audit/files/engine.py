"""A third-party file on ONNX Runtime, unchanged, behind the interface of a bundle's engine."""

import numpy as np
import torch

from ...runtime.engines import CpuEngine, Engine, EngineIdentity, Logits
from ...runtime.engines.cpu import largest_batch, open_session
from ...runtime.errors import InputError, reading
from ...runtime.images import Batch
from ...runtime.manifest import EulerPath
from ...runtime.probes import logit_error, probe_images
from .interface import Interface
from .onnx_file import OnnxFile


class FileEngine(Engine):
    def __init__(self, file: OnnxFile, interface: Interface) -> None:
        self._interface, shape = interface, interface.shape
        self.min_batch = interface.batch or 1
        self.max_batch = interface.batch or largest_batch(shape.height, shape.width)
        probes = probe_images(shape)
        with reading(file.path, "a classifier that ONNX Runtime can run"):
            self._session = open_session(file.content)
            self.classes = self._run_batch(np.resize(probes, (self.min_batch, *shape.chw)), None).shape[1]
        if self.classes < 2:
            raise InputError(f"{file.path} gives one number for each image, and must give a score for each class")
        singly = np.concatenate([self.run(image[None]) for image in probes])
        broken = int((~np.isfinite(singly)).any(axis=1).sum())
        self.fault = (
            f"{file.path} gives NaN or infinite scores for {broken} of {len(probes)} probe images" if broken else None
        )
        """Not raised, since an audit's answer to such a candidate is a FAIL."""
        dynamic = any(node.op_type.startswith("DynamicQuantize") for node in file.model.graph.node)
        self.alone = dynamic or self._depends_on_batch(probes, singly)
        """Whether images are run one at a time, since an answer would otherwise depend on its batch mates."""
        if self.alone:
            self.max_batch = 1

    @property
    def runs_on(self) -> EngineIdentity:
        return CpuEngine.identity()

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        values = self._interface.feed(torch.from_numpy(images)).numpy().astype(self._interface.dtype, order="C")
        (scores,) = self._session.run([self._interface.output], {self._interface.input: values})
        return scores.reshape(len(images), -1).astype(np.float32)

    def _depends_on_batch(self, probes: Batch, singly: Logits) -> bool:
        try:
            # A score that is NaN both alone and in a batch does not depend on the batch.
            together, alone = (np.where(np.isfinite(scores), scores, 0) for scores in (self.run(probes), singly))
            return logit_error(together, alone) > 0.002
        except Exception:  # It declares any batch size, and has one baked in.
            return True
