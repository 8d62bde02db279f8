"""What a bundle is made from: one of our checkpoints, or anyone's ONNX file."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from ..audit.doubts import check_preprocessing
from ..audit.files import FileEngine, Interface, OnnxFile, Preprocessing, class_names
from ..audit.files.classes import Classes
from ..datasets import Dataset, Fingerprints, Split
from ..runtime.bundle import sha256
from ..runtime.engines import CpuEngine, Engine
from ..runtime.errors import InputError
from ..runtime.images import Batch, to_batch
from ..runtime.manifest import EulerPath, Paths, draw_path
from ..runtime.probes import logit_error, probe_images
from ..runtime.schema import DataUse, InputShape
from ..runtime.verdict import is_right
from ..train import load_checkpoint
from ..train.models import Apode
from .adopt import adopt
from .calibrate import calibration_split
from .graph import Graph
from .lint import lint_for_tensorrt
from .parity import TOLERANCE, ExportError, check_parity
from .variants import model_graph, why_not_exportable


class Source(ABC):
    name: str
    sha256: str
    shape: InputShape
    classes: tuple[str, ...]
    fingerprints: Fingerprints
    batch: int | None = None
    paths: Paths | None = None
    training: DataUse | None = None
    adversarial_eps: float | None = None
    notes: tuple[str, ...] = ()

    @abstractmethod
    def graph(self, *, takes_path: bool) -> Graph:
        """The model in FP32."""

    @abstractmethod
    def check(self, name: str, engine: Engine, images: Batch, *, takes_path: bool) -> float:
        """How far an FP32 graph's answers are from the original's. Raises if that is too far."""


class CheckpointSource(Source):
    def __init__(self, file: Path, path_seed: int) -> None:
        checkpoint = load_checkpoint(file)
        info, self._model, self.fingerprints = checkpoint.info, checkpoint.model, checkpoint.fingerprints
        self.name, self.shape, self.classes, self.training = info.model.name, info.input, info.classes, info.training
        self.sha256, self.adversarial_eps = sha256(file.read_bytes()), info.recipe.adversarial
        if reason := why_not_exportable(info.model):
            raise InputError(f"{file} cannot be exported: {reason}")
        if isinstance(self._model, Apode) and self._model.config.draws_paths:
            steps, probabilities = self._model.config.steps, self._model.config.probabilities
            mask = draw_path(probabilities, steps, np.random.default_rng(path_seed))
            self.paths = Paths(steps=steps, probabilities=probabilities, seed=path_seed, masks=(tuple(mask.tolist()),))

    def graph(self, *, takes_path: bool) -> Graph:
        mask = self.paths.masks[0] if self.paths and not takes_path else None
        return model_graph(self._model, self.shape, len(self.classes), mask)

    def check(self, name: str, engine: Engine, images: Batch, *, takes_path: bool) -> float:
        paths: list[EulerPath | None] = [None]
        if self.paths:  # Between them, a path's rotations use every function at every step.
            mask, count = np.array(self.paths.masks[0], np.int64), len(self.paths.probabilities)
            paths = [(mask + turn) % count for turn in range(count if takes_path else 1)]
        return check_parity(name, engine, self._model, images, paths, takes_path=takes_path)


class FileSource(Source):
    def __init__(self, path: Path, given: Preprocessing, classes: Classes, dataset: Dataset | None) -> None:
        file = OnnxFile.read(path)
        if file.precision != "fp32":
            as_it_is = "".join(f" (for TensorRT, {problem})" for problem in lint_for_tensorrt(file.model)[:1])
            raise InputError(
                f"{path} is already {'quantized' if file.precision == 'int8' else 'FP16'}: export its FP32 original, "
                f"or compare the two with `edgeproof audit --reference`{as_it_is}"
            )
        interface = Interface.of(file, given, dataset.train if dataset else None)
        if interface.dtype == np.float64:
            raise InputError(f"{path} computes in float64: convert it to FP32 first")
        self._original = FileEngine(file, interface)
        self.name, self.sha256, self.fingerprints = "onnx", sha256(file.content), Fingerprints()
        self.shape, self.classes = interface.shape, class_names(self._original.classes, classes, dataset)
        if dataset and set(dataset.classes) == set(self.classes):  # Otherwise its labels may mean nothing.
            labelled = dataset.relabelled(calibration_split(dataset), self.classes)
            check_preprocessing(path.name, lambda count: self._score(labelled[:count]), len(self.classes))

        self._graph, self._lost_softmax = adopt(file, interface, len(self.classes), batch=None)
        if not self._takes_any_batch():
            self.batch = batch = interface.batch or 1
            self._graph, _ = adopt(file, interface, len(self.classes), batch=batch)
            self.notes = (f"the model has its batch size of {batch} built in, so the bundle's graphs keep it",)

    def graph(self, *, takes_path: bool) -> Graph:
        return self._graph

    def check(self, name: str, engine: Engine, images: Batch, *, takes_path: bool) -> float:
        """As a share of the largest output, since a third-party model's logits may run to thousands."""
        logits = engine.run(images)
        error = logit_error(softmax(logits, axis=1) if self._lost_softmax else logits, self._original.run(images))
        if not error <= TOLERANCE:
            raise ExportError(
                f"the {name} graph differs from the original by {error:.2g}, and the limit is {TOLERANCE:g}"
            )
        return error

    def _score(self, split: Split) -> NDArray[np.float64]:
        return is_right(self._original.run(to_batch(split.pixels(self.shape))), split.labels)

    def _takes_any_batch(self) -> bool:
        try:
            engine = CpuEngine(self._graph.to_onnx().SerializeToString())
            for count in (1, 3):
                self.check("", engine, probe_images(self.shape)[:count], takes_path=False)
        except Exception:  # ONNX Runtime's errors share no base class of their own.
            return False
        return True
