"""One of our checkpoints as a source."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ...graph import NewClassifier
from ...runtime.bundle import sha256
from ...runtime.engines import Engine, Logits
from ...runtime.errors import ExportError, InputError
from ...runtime.images import Batch
from ...runtime.paths import Paths, draw_path
from ...train import load_checkpoint
from ...train.models import Apode, ApodeConfig, Model, ModelConfig, SodefConfig, SonetConfig
from ..targets import Target
from ..variants import VariantPlan
from .lower import lower
from .source import Source
from .unroll import unroll

PathChoice = Literal["fixed", "random"] | int


def why_not_exportable(config: ModelConfig) -> str | None:
    is_ode = isinstance(config, ApodeConfig)
    if isinstance(config, (SodefConfig, SonetConfig)) or (is_ode and (config.noise or config.members)):
        return f"{config.name} is a baseline for the papers' tables, and runs only in PyTorch"
    if is_ode and config.solver != "euler":
        return f"it was trained with the solver {config.solver}, and only euler can be unrolled"
    return None


class CheckpointSource(Source):
    def __init__(self, file: Path, targets: Sequence[Target], paths: PathChoice, path_seed: int) -> None:
        """Load the checkpoint. A graph that is made for no one target takes the form that suits `targets`."""
        checkpoint = load_checkpoint(file)
        info, self._model, self.fingerprints = checkpoint.info, checkpoint.model, checkpoint.fingerprints
        self.name, self.shape, self.classes, self.training = info.model.name, info.input, info.classes, info.training
        self.sha256, self.adversarial_eps = sha256(file.read_bytes()), info.recipe.adversarial
        self._random, self._targets = paths == "random", targets
        if reason := why_not_exportable(info.model):
            raise InputError(f"{file} cannot be exported: {reason}")
        if isinstance(config := info.model, ApodeConfig):
            self.steps, rng = config.steps, np.random.default_rng(path_seed)
            count = paths if isinstance(paths, int) else 1
            masks = tuple(tuple(draw_path(config.probabilities, config.steps, rng).tolist()) for _ in range(count))
            if config.draws_paths:
                self.paths = Paths(steps=config.steps, probabilities=config.probabilities, seed=path_seed, masks=masks)

    def path_input(self, plan: VariantPlan) -> Paths | None:
        return self.paths.on_grid(plan.steps) if self.paths and (self._random or plan.is_reference) else None

    def graph(self, plan: VariantPlan) -> ir.Model:
        paths = self.path_input(plan)
        new = NewClassifier(self.shape, path_steps=paths.steps if paths else 0)
        if not isinstance(self._model, Apode):
            return new.finish(lower(self._model, new, new.images), len(self.classes))
        targets = [plan.target] if plan.target else self._targets
        gathers = plan.is_reference or all(target.gathers_weights for target in targets)
        route = self._masks(plan) or ("gather" if gathers else "branch")
        return new.finish(unroll(self._model, new, plan.steps or self._model.config.steps, route), len(self.classes))

    @torch.no_grad()
    def error(self, plan: VariantPlan, engine: Engine, images: Batch) -> float:
        """Return the largest difference in any logit between the engine and the checkpoint's model."""
        model, inputs = copy.copy(self._model), torch.from_numpy(images)
        if plan.steps and isinstance(model, Apode):
            model.config = model.config.model_copy(update={"steps": plan.steps})
        if (paths := self.path_input(plan)) is None:
            return _difference(engine.run(images), _along_masks(model, inputs, self._masks(plan)))
        # Between them, a path's rotations use every function at every step.
        turns = [(paths.first + turn) % len(paths.probabilities) for turn in range(len(paths.probabilities))]
        return float(np.max([_difference(engine.run(images, path), model(inputs, path.tolist())) for path in turns]))

    def _masks(self, plan: VariantPlan) -> Sequence[Sequence[int]]:
        """Those that the plan's graph unrolls."""
        return self.paths.on_grid(plan.steps).masks if self.paths and not self.path_input(plan) else ()


def _along_masks(model: Model, images: Tensor, masks: Sequence[Sequence[int]]) -> Tensor:
    """For several masks, the logarithm of their mean probabilities."""
    if len(masks) < 2:
        return model(images, *masks)
    return torch.stack([model(images, mask).log_softmax(1) for mask in masks]).logsumexp(0) - math.log(len(masks))


def _difference(found: Logits, expected: Tensor) -> float:
    if not expected.isfinite().all():
        raise ExportError("the checkpoint's model gives NaN or infinite logits")
    return float(np.abs(found - expected.numpy()).max())
