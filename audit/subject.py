"""A model under audit: the engine that judges it, and the twin that supplies its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..perturb import margin
from ..runtime.engines import Engine, Logits
from ..runtime.manifest import EulerPath, Paths, Precision
from ..runtime.probes import logit_error
from .twin import Twin

Scores = NDArray[np.float64]
"""For each image, the share of the paths tried on which the model was right. 0 or 1 if it is not random."""

EOT_DRAWS = 4
COMPARING_PATHS = 4
SCORING_PATHS = 4


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    precision: Precision
    engine: Engine
    twin: Twin
    paths: Paths | None
    """Set for a model that takes a random path."""
    rng: np.random.Generator

    @property
    def eot_draws(self) -> int:
        return EOT_DRAWS if self.paths else 1

    def draw_paths(self, count: int) -> Sequence[EulerPath | None]:
        return [self.paths.draw(self.rng) for _ in range(count)] if self.paths else [None]

    def differentiable(self, images: Tensor) -> Tensor:
        return self.twin(images, self.draw_paths(1)[0])

    def compare(self, images: Tensor, labels: Tensor, paths: Sequence[EulerPath | None]) -> tuple[Scores, Scores]:
        """The engine's score and mean margin on paths shared by the batch. For choosing, not for reporting."""
        runs = [self.engine.run(images.numpy(), path) for path in paths]
        margins = [margin(torch.from_numpy(logits), labels).numpy() for logits in runs]
        return np.mean([is_right(logits, labels) for logits in runs], axis=0), np.mean(margins, axis=0)

    def score(self, images: Tensor, labels: Tensor) -> Scores:
        """The engine's judgement. Each image gets fresh paths of its own, which keeps images independent."""
        if self.paths is None:
            return is_right(self.engine.run(images.numpy()), labels)
        rounds = []
        for _ in range(SCORING_PATHS):
            rows = [self.engine.run(image[None], self.paths.draw(self.rng)) for image in images.numpy()]
            rounds.append(is_right(np.concatenate(rows), labels))
        return np.mean(rounds, axis=0)

    @torch.no_grad()
    def twin_score(self, images: Tensor, labels: Tensor, paths: Sequence[EulerPath | None]) -> Scores:
        return np.mean([is_right(self.twin(images, path).numpy(), labels) for path in paths], axis=0)

    @torch.no_grad()
    def twin_error(self, images: Tensor) -> float:
        """How far the twin's logits are from the engine's."""
        path = self.draw_paths(1)[0]
        return logit_error(self.twin(images, path).numpy(), self.engine.run(images.numpy(), path))


def is_right(logits: Logits, labels: Tensor) -> Scores:
    """By the argmax that `predict` uses. Logits that are not finite, which it refuses, count as wrong."""
    return ((logits.argmax(axis=1) == labels.numpy()) & np.isfinite(logits).all(axis=1)).astype(np.float64)
