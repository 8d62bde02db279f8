"""A model under audit: the engine that judges it, and the twin that supplies its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..perturb import margin
from ..perturb.losses import Model
from ..runtime.engines import Engine, Logits
from ..runtime.manifest import EulerPath, Paths, Precision
from ..runtime.verdict import is_right
from .twin import Twin

Scores = NDArray[np.float64]
"""For each image, the share of the paths tried on which the model was right. 0 or 1 if it is not random."""

SCORING_PATHS = 4


@dataclass(eq=False)
class Subject:
    name: str
    precision: Precision
    engine: Engine
    twin: Twin | None
    """None if the graph has an operator that no twin follows."""
    paths: Paths | None = None
    """Set for a model that takes a random path."""
    sha256: str = ""
    size: int = 0
    doubts: list[str] = field(default_factory=list)
    """What is known before measuring to rule out a PASS."""
    without_twin: str = ""
    """Why it has no twin."""
    masked: bool = False
    """Whether a trial has already shown that its gradients cannot be relied on."""
    suspect: bool = False
    """Whether the images so far show a sign that its attack is failing."""
    made_from_reference: bool = False
    """Whether the reference is taken to be its float form, with no change to its steps, paths or training."""
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def lose_twin(self, cause: Exception) -> None:
        self.twin, self.without_twin = (
            None,
            f"{cause}; so it meets only black-box and transfer attacks, which are weaker",
        )

    def draw_paths(self, count: int) -> Sequence[EulerPath | None]:
        return [self.paths.draw(self.rng) for _ in range(count)] if self.paths else [None]

    @property
    def rounds(self) -> bool:
        """Whether it computes below FP32, whatever its tensors are declared as."""
        return self.precision != "fp32" or bool(self.twin and self.twin.rounds)

    def draws(self, wanted: int) -> int:
        return wanted if self.paths else 1

    @property
    def device(self) -> torch.device:
        return self.twin.device if self.twin else torch.device("cpu")

    def differentiable(self, path: EulerPath | None = None, *, relaxed: bool = False) -> Model:
        """The twin: on `path`, or else on a fresh one at each call."""
        twin = self.twin
        assert twin is not None
        return lambda images: twin(images, self.draw_paths(1)[0] if path is None else path, relaxed=relaxed)

    def answers(self, images: Tensor) -> NDArray[np.int64]:
        return self.engine.run(images.numpy(), self.draw_paths(1)[0]).argmax(axis=1)

    def compare(self, images: Tensor, labels: Tensor, paths: Sequence[EulerPath | None]) -> tuple[Scores, Scores]:
        """The engine's score and mean margin on paths shared by the batch. For choosing, not for reporting."""
        runs = [self.engine.run(images.numpy(), path) for path in paths]
        margins = [margin(unsaturated(logits), labels).nan_to_num(-torch.inf).numpy() for logits in runs]
        scores = np.mean([is_right(logits, labels.numpy()) for logits in runs], axis=0)
        return scores, np.array(margins, np.float64).mean(axis=0)

    def score(self, images: Tensor, labels: Tensor, *, rounds: int = SCORING_PATHS) -> Scores:
        """The engine's judgement. Each image gets fresh paths of its own, which keeps images independent."""
        if self.paths is None:
            return is_right(self.engine.run(images.numpy()), labels.numpy())
        scores = []
        for _ in range(rounds):
            rows = [self.engine.run(image[None], self.paths.draw(self.rng)) for image in images.numpy()]
            scores.append(is_right(np.concatenate(rows), labels.numpy()))
        return np.mean(scores, axis=0)


def originals(subjects: Sequence[Subject]) -> dict[Subject, Subject]:
    """For each, the first that is the same file on the same engine. Often `fp32` is its reference, byte for byte."""
    first: dict[object, Subject] = {}
    return {s: first.setdefault((s.sha256, type(s.engine)), s) if s.sha256 and not s.paths else s for s in subjects}


def unsaturated(outputs: Logits) -> Tensor:
    """Probabilities are all but flat near 1, and their logarithms are not."""
    probabilities = (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=0.02)
    return torch.from_numpy(np.log(outputs.clip(1e-44)) if probabilities else outputs)
