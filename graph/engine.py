"""A third-party file on any backend, with its layers unchanged, behind the interface of a bundle's engine."""

import numpy as np
import torch

from ..runtime.engines import Backend, CpuEngine, Engine, EngineIdentity, Logits, largest_batch, open_session
from ..runtime.errors import InputError, describe, reading
from ..runtime.images import Batch
from ..runtime.paths import EulerPath
from ..runtime.probes import logit_error, probe_images
from .elsewhere import open_on
from .files import OnnxFile
from .interface import Interface
from .passes.normalise import normalise
from .twin import Twin, UnsupportedError


class FileEngine(Engine):
    def __init__(self, file: OnnxFile, interface: Interface, backend: type[Backend] = CpuEngine) -> None:
        self._file, self._interface, shape = file, interface, interface.shape
        self.min_batch = interface.batch or 1
        self.max_batch = interface.batch or largest_batch(shape.height, shape.width)
        probes, self._elsewhere = probe_images(shape), None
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
        dynamic = any(node.op_type.startswith("DynamicQuantize") for node in file.model.graph)
        self.alone = dynamic or self._depends_on_batch(probes, singly)
        """Whether images are run one at a time, since an answer would otherwise depend on its batch mates."""
        if self.alone:
            self.max_batch = 1
        if backend is not CpuEngine:
            batch = self.min_batch if self.alone else interface.batch
            with reading(file.path, f"a classifier that the {backend.name} backend can run"):
                self._elsewhere = open_on(backend, file, interface, self.classes, batch)
            del self._session

    @property
    def runs_on(self) -> EngineIdentity:
        return self._elsewhere.runs_on if self._elsewhere else CpuEngine.identity()

    def twin(self) -> Twin:
        """It takes images in [0, 1], and feeds them as this engine does."""
        interface, name = self._interface, self._file.path.name
        try:
            model = normalise(self._file.model, interface)
        except Exception as error:  # The libraries' errors share no base class of their own.
            raise UnsupportedError(f"cannot take gradients through {name}: {describe(error)}") from error
        return Twin(model, name, feed=interface.feed, batch=interface.batch, alone=self.alone)

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        values = self._interface.feed(torch.from_numpy(images)).numpy().astype(self._interface.dtype, "C", copy=False)
        if self._elsewhere:
            return self._elsewhere.run(values.astype(np.float32, copy=False).reshape(images.shape))
        (scores,) = self._session.run([self._interface.output], {self._interface.input: values})
        return scores.reshape(len(images), -1).astype(np.float32)

    def _depends_on_batch(self, probes: Batch, singly: Logits) -> bool:
        try:
            # A score that is NaN both alone and in a batch does not depend on the batch.
            together, alone = (np.where(np.isfinite(scores), scores, 0) for scores in (self.run(probes), singly))
            return logit_error(together, alone) > 0.002
        except Exception:  # It declares any batch size, and has one baked in.
            return True
