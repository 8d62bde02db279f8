"""What a bundle is made from: one of our checkpoints, or anyone's ONNX file."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from scipy.special import softmax

from ..audit.feeding import check_feeding
from ..audit.files import FileEngine, Interface, OnnxFile, Preprocessing, class_names
from ..audit.files.classes import Classes
from ..datasets import Dataset, Fingerprints
from ..runtime.bundle import sha256
from ..runtime.engines import CpuEngine, Engine
from ..runtime.errors import InputError
from ..runtime.images import Batch
from ..runtime.manifest import Paths, draw_path
from ..runtime.probes import logit_error, probe_images
from ..runtime.schema import DataUse, InputShape
from ..train import load_checkpoint
from ..train.models import Apode, ApodeConfig, Model, ModelConfig, SodefConfig, SonetConfig
from .adopt import adopt
from .calibrate import calibration_split
from .graph import Graph
from .lint import lint_for_tensorrt
from .lower import lower
from .parity import TOLERANCE, ExportError, along_masks, on_grid, parity_error
from .serialize import to_onnx
from .unroll import unroll
from .variants import Plan

PathChoice = Literal["fixed", "random"] | int

MAX_MASKS = 64


class Source(ABC):
    name: str
    sha256: str
    shape: InputShape
    classes: tuple[str, ...]
    fingerprints: Fingerprints
    batch: int | None = None
    steps: int | None = None
    """The Euler steps that an ODE model was trained with."""
    paths: Paths | None = None
    training: DataUse | None = None
    adversarial_eps: float | None = None
    notes: tuple[str, ...] = ()
    only_for_tensorrt = False
    """Whether even the graphs that suit any target are to take TensorRT's form."""

    @abstractmethod
    def graph(self, plan: Plan) -> Graph:
        """The model in FP32, with the plan's steps and in the form that suits its target."""

    @abstractmethod
    def check(self, plan: Plan, engine: Engine, images: Batch) -> float:
        """How far an FP32 graph's answers are from the original's. Raises if that is too far."""

    def split(self, dataset: Dataset) -> Dataset:
        """As training did, so that its held-out images stay unseen."""
        return dataset.with_test_split((self.training and self.training.split_seed) or 0)


def open_source(
    file: Path, given: Preprocessing, classes: Classes, dataset: Dataset | None, paths: PathChoice, path_seed: int
) -> Source:
    if path_seed < 0:
        raise InputError(f"the path seed must not be negative, and is {path_seed}")
    if paths not in ("fixed", "random", *range(1, MAX_MASKS + 1)):
        raise InputError(f"--paths is fixed, random, or a number from 1 to {MAX_MASKS}, not {paths!r}")
    source: Source
    if file.suffix.lower() == ".onnx":
        source = FileSource(file, given, classes, dataset)
    elif given != Preprocessing() or classes is not None:
        raise InputError(f"{file} is a checkpoint, which holds its own preprocessing and class names")
    else:
        source = CheckpointSource(file, paths, path_seed)
    if paths != "fixed" and source.paths is None:
        raise InputError(f"--paths is for a checkpoint of a model that draws paths, and {file} is not one")
    return source


def why_not_exportable(config: ModelConfig) -> str | None:
    is_ode = isinstance(config, ApodeConfig)
    if isinstance(config, (SodefConfig, SonetConfig)) or (is_ode and (config.noise or config.members)):
        return f"{config.name} is a baseline for the papers' tables, and runs only in PyTorch"
    if is_ode and config.solver != "euler":
        return f"it was trained with the solver {config.solver}, and only euler can be unrolled"
    return None


class CheckpointSource(Source):
    def __init__(self, file: Path, paths: PathChoice, path_seed: int) -> None:
        checkpoint = load_checkpoint(file)
        info, self.model, self.fingerprints = checkpoint.info, checkpoint.model, checkpoint.fingerprints
        self.name, self.shape, self.classes, self.training = info.model.name, info.input, info.classes, info.training
        self.sha256, self.adversarial_eps = sha256(file.read_bytes()), info.recipe.adversarial
        self._random = paths == "random"
        if reason := why_not_exportable(info.model):
            raise InputError(f"{file} cannot be exported: {reason}")
        if isinstance(config := info.model, ApodeConfig):
            self.steps, rng, count = (
                config.steps,
                np.random.default_rng(path_seed),
                paths if isinstance(paths, int) else 1,
            )
            masks = tuple(tuple(draw_path(config.probabilities, config.steps, rng).tolist()) for _ in range(count))
            if config.draws_paths:
                self.paths = Paths(steps=config.steps, probabilities=config.probabilities, seed=path_seed, masks=masks)

    def with_model(self, model: Model) -> "CheckpointSource":
        other = copy.copy(self)
        other.model = model
        return other

    def masks(self, plan: Plan) -> Sequence[Sequence[int]]:
        """Those that the plan's graph unrolls."""
        return self.paths.on_grid(plan.steps).masks if self.paths and not self._path_input(plan) else ()

    def graph(self, plan: Plan) -> Graph:
        graph = Graph(self.shape, len(self.classes), self._path_input(plan))
        if isinstance(self.model, Apode):
            gathers = plan.is_reference or plan.target == "tensorrt" or self.only_for_tensorrt
            route = self.masks(plan) or ("gather" if gathers else "branch")
            graph.output = unroll(self.model, graph, plan.steps or self.model.config.steps, route)
        else:
            graph.output = lower(self.model, graph, "images")
        return graph

    def check(self, plan: Plan, engine: Engine, images: Batch) -> float:
        model, inputs = on_grid(self.model, plan.steps), torch.from_numpy(images)
        with torch.no_grad():
            if (paths := self._path_input(plan)) is None:
                return parity_error(plan.name, engine.run(images), along_masks(model, inputs, self.masks(plan)))
            # Between them, a path's rotations use every function at every step.
            count = len(paths.probabilities)
            turns = [(paths.first + turn) % count for turn in range(count)]
            return max(parity_error(plan.name, engine.run(images, p), model(inputs, p.tolist())) for p in turns)

    def _path_input(self, plan: Plan) -> Paths | None:
        return self.paths.on_grid(plan.steps) if self.paths and (self._random or plan.is_reference) else None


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
        if self._original.fault:
            raise InputError(self._original.fault)
        self.name, self.sha256, self.fingerprints = "onnx", sha256(file.content), Fingerprints()
        self.shape, self.classes = interface.shape, class_names(self._original.classes, classes, dataset)
        if dataset and set(dataset.classes) == set(self.classes):  # Otherwise its labels may mean nothing.
            labelled = dataset.relabelled(calibration_split(dataset), self.classes)
            check_feeding(
                path.name,
                self._original,
                lambda n: (labelled[:n].pixels(self.shape), labelled.labels[:n]),
                self.classes,
            )

        self._graph, self._lost_softmax = adopt(file, interface, len(self.classes), batch=None)
        if not self._takes_any_batch():
            self.batch = batch = interface.batch or 1
            self._graph, _ = adopt(file, interface, len(self.classes), batch=batch)
            self.notes = (f"the model has its batch size of {batch} built in, so the bundle's graphs keep it",)

    def graph(self, plan: Plan) -> Graph:
        return self._graph

    def check(self, plan: Plan, engine: Engine, images: Batch) -> float:
        """As a share of the largest output, since a third-party model's logits may run to thousands."""
        logits = engine.run(images)
        error = logit_error(softmax(logits, axis=1) if self._lost_softmax else logits, self._original.run(images))
        if not error <= TOLERANCE:
            raise ExportError(
                f"the {plan.name} graph differs from the original by {error:.2g}, and the limit is {TOLERANCE:g}"
            )
        return error

    def _takes_any_batch(self) -> bool:
        try:
            engine = CpuEngine(to_onnx(self._graph).SerializeToString())
            for count in (1, 3):
                self.check(Plan(), engine, probe_images(self.shape)[:count])
        except Exception:  # ONNX Runtime's errors share no base class of their own.
            return False
        return True
