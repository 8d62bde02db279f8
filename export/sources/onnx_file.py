"""Anyone's FP32 ONNX file as a source, or the one that PyTorch exports of a module."""

from functools import partial

import numpy as np
import onnx_ir as ir
from scipy.special import expit, softmax

from ...audit import check_feeding, trial_size
from ...datasets import Dataset, Fingerprints, model_classes
from ...graph import ModelFile, Original, adopt, to_bytes
from ...runtime.engines import CpuEngine, Engine
from ...runtime.errors import InputError
from ...runtime.images import Batch
from ...runtime.probes import logit_error, probe_images
from ..calibrate import calibration_split
from ..targets import TARGETS
from ..variants import TOLERANCE, VariantPlan
from .source import Source

_ENDINGS = {None: np.asarray, "softmax": partial(softmax, axis=1), "sigmoid": expit}


class FileSource(Source):
    def __init__(self, model: Original, dataset: Dataset | None) -> None:
        path, self.notes = model.file.path, model.notes
        if (precision := model.file.precision) != "fp32":
            graph = model.file.model
            problems = (f" (for {t.title}, {problem})" for t in TARGETS.values() for problem in t.problems(graph))
            raise InputError(
                f"{path} is already {'quantized' if precision == 'int8' else precision.upper()}: export its FP32 "
                f"original, or compare the two with `edgeproof audit --reference`{next(problems, '')}"
            )
        file = ModelFile.third_party(model, dataset.train if dataset else None)
        interface = file.interface
        assert file.onnx and interface
        if file.fault or interface.dtype == np.float64:
            raise InputError(file.fault or f"{path} computes in float64: convert it to FP32 first")
        self._original, self._export_error = file.open(CpuEngine), partial(model.error, feed=interface.feed)
        self.name, self.sha256, self.shape, self.fingerprints = model.name, file.sha256, file.shape, Fingerprints()
        classes = model_classes(self._original.classes, model.given.get("classes"), file.classes, dataset)
        self.classes, self.class_ids = classes.names, classes.ids

        scores = self._original.run(probe_images(self.shape))
        add_up = (scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, rtol=0, atol=1e-5)
        probabilities = "sigmoid" if file.threshold else "softmax" if add_up else None
        adopted = partial(adopt, file.onnx, interface, len(self.classes), probabilities=probabilities)
        self._graph, self._ending = adopted(batch=None)
        self.activation = self._ending or file.activation
        if not self._takes_any_batch():
            self.batch = batch = interface.batch or 1
            self._graph, _ = adopted(batch=batch)
            self.notes += (f"the model has its batch size of {batch} built in, so the bundle's graphs keep it",)

    def check_feeding(self, dataset: Dataset) -> None:
        some = dataset.relabelled(calibration_split(dataset), self.classes)[: trial_size(self.shape)]
        check_feeding(self.name, self._original, some.pixels(self.shape), some.labels, self.classes)

    def release_original(self) -> None:
        del self._original, self._export_error

    def graph(self, plan: VariantPlan) -> ir.Model:
        return self._graph

    def error(self, plan: VariantPlan, engine: Engine, images: Batch) -> float:
        """Measure it as a share of the largest output, since a third-party model's logits may run to thousands."""
        found = _ENDINGS[self._ending](engine.run(images))
        return logit_error(found, self._original.run(images)) + self._export_error(images)

    def _takes_any_batch(self) -> bool:
        try:
            engine, probes = CpuEngine(to_bytes(self._graph)), probe_images(self.shape)
            return all(self.error(VariantPlan(), engine, probes[:count]) <= TOLERANCE for count in (1, 3))
        except Exception:  # ONNX Runtime's errors share no base class of their own.
            return False
