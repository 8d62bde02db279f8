"""A model under audit: the engine that judges it, and the twin that supplies its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...graph import Saturation, Twin
from ...perturb import Scorer, margin
from ...runtime.engines import Engine, Logits
from ...runtime.paths import EulerPath, Paths
from ...runtime.schema import Precision
from ...runtime.verdict import is_right

Scores = NDArray[np.float64]
"""For each image, the share of the paths tried on which the model was right. 0 or 1 if it is not random."""

SCORING_PATHS = 4


@dataclass(frozen=True, eq=False)
class ModelUnderTest:
    name: str
    precision: Precision
    engine: Engine
    twin: Twin | None
    """None if the graph has an operator that no twin follows."""
    paths: Paths | None = None
    """Set for a model that takes a random path."""
    sha256: str = ""
    size: int = 0
    doubts: tuple[str, ...] = ()
    """What is known before measuring to rule out a PASS."""
    without_twin: str = ""
    """Why it has no twin."""
    masked: bool = False
    """Whether a trial, or the images so far, have shown that its gradients cannot be relied on."""
    saturation: Saturation = (None, None)
    made_from_reference: bool = False
    """Whether the reference is taken to be its float form, with no change to its steps, paths or training."""
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    """Its stream of paths."""

    def lacking_twin(self, cause: Exception) -> "ModelUnderTest":
        weaker = f"{cause}; so it meets only black-box and transfer attacks, which are weaker"
        return replace(self, twin=None, without_twin=weaker)

    def doubted(self, *doubts: str) -> "ModelUnderTest":
        return replace(self, doubts=(*self.doubts, *doubts))

    def seeded(self, seed: Sequence[int] | np.random.SeedSequence) -> "ModelUnderTest":
        return replace(self, rng=np.random.default_rng(seed))

    def draw_path(self) -> EulerPath | None:
        return self.paths.draw(self.rng) if self.paths else None

    def draw_paths(self, count: int) -> Sequence[EulerPath | None]:
        return [self.draw_path() for _ in range(self.draws(count))]

    @property
    def rounds(self) -> bool:
        """Whether it computes below FP32, whatever its tensors are declared as."""
        return self.precision != "fp32" or bool(self.twin and self.twin.rounds)

    def draws(self, wanted: int) -> int:
        return wanted if self.paths else 1

    @property
    def device(self) -> torch.device:
        return self.twin.device if self.twin else torch.device("cpu")

    def differentiable(self, path: EulerPath | None = None, *, relaxed: bool = False) -> Scorer:
        """The twin: on `path`, or else on a fresh one at each call."""
        twin = self.twin
        assert twin is not None
        return lambda images: twin(images, self.draw_path() if path is None else path, relaxed=relaxed)

    def answers(self, images: Tensor) -> NDArray[np.int64]:
        return self.engine.run(images.numpy(), self.draw_path()).argmax(axis=1)

    def judge(self, images: Tensor, labels: Tensor) -> tuple[Scores, NDArray[np.int64]]:
        """`score` and `answers`, from one run unless it is random."""
        if self.paths:
            return self.score(images, labels), self.answers(images)
        logits = self.engine.run(images.numpy())
        return is_right(logits, labels.numpy()), logits.argmax(axis=1)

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


def originals(models: Sequence[ModelUnderTest]) -> dict[ModelUnderTest, ModelUnderTest]:
    """For each, the first that is the same file on the same engine. Often `fp32` is its reference, byte for byte."""
    first: dict[object, ModelUnderTest] = {}
    return {s: first.setdefault((s.sha256, type(s.engine)), s) if s.sha256 and not s.paths else s for s in models}


def unsaturated(outputs: Logits) -> Tensor:
    """Probabilities are all but flat near 1, and their logarithms are not."""
    probabilities = (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=0.02)
    return torch.from_numpy(np.log(outputs.clip(1e-44)) if probabilities else outputs)
