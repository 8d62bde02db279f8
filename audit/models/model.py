"""A model under audit: the engine that judges it, and the twin that supplies its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...graph import ModelFile, Saturation, Twin, UnsupportedError
from ...perturb import Scorer
from ...runtime.engines import Engine, Logits
from ...runtime.paths import EulerPath, Paths
from ...runtime.schema import Precision
from ...runtime.verdict import leads_of, scores_of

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
    identity: str = ""
    threshold: float = 0
    """These two are its file's."""
    doubts: tuple[str, ...] = ()
    """What is known before measuring to rule out a PASS."""
    without_twin: str = ""
    """Why it has no twin."""
    masked: bool = False
    """Whether a trial, or the images so far, have shown that its gradients cannot be relied on."""
    saturation: Saturation = (None, None)
    made_from_reference: bool = False
    """Whether the reference is taken to be its float form, with no change to its steps, paths or training."""
    fed_otherwise: bool = False
    """Whether the user described how it, or its reference, is fed, and the other is fed in another way."""
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    """Its stream of paths."""

    @classmethod
    def of(cls, file: ModelFile, engine: Engine, *, twin: bool = True) -> "ModelUnderTest":
        """Pair a file's engine with its twin. The file's bytes are not kept."""
        facts = file.sha256, len(file.content), file.identity, file.threshold
        model = cls(file.name, file.precision, engine, None, file.paths, *facts)
        try:
            return replace(model, twin=file.twin()) if twin else model
        except UnsupportedError as error:
            return model.lacking_twin(error)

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
        """Give the twin: on `path`, or else on a fresh one at each call."""
        twin = self.twin
        assert twin is not None
        return lambda images: twin(images, self.draw_path() if path is None else path, relaxed=relaxed)

    def answers(self, images: Tensor) -> NDArray[np.int64]:
        return self.engine.run(images.numpy(), self.draw_path()).argmax(axis=1)

    def decisions(self, images: Tensor) -> Tensor:
        """Tell which labels a multi-label model has on for each image."""
        return torch.from_numpy(self.engine.run(images.numpy()) > self.threshold)

    def judge(self, images: Tensor, labels: Tensor) -> tuple[Scores, NDArray[Any]]:
        """Give the scores and the answers, from one run unless the model is random."""
        if self.paths:
            return self.score(images, labels), self.answers(images)
        logits = self._outputs(images, labels)
        return scores_of(logits, labels.numpy()), logits.argmax(axis=1) if labels.ndim == 1 else logits > 0

    def compare(self, images: Tensor, labels: Tensor, paths: Sequence[EulerPath | None]) -> tuple[Scores, Scores]:
        """Give the engine's score and mean margin on paths that the batch shares. For choosing, not for reporting."""
        leads = np.array([leads_of(self._outputs(images, labels, path), labels.numpy()) for path in paths])
        return (leads >= 0).mean(axis=0), leads.mean(axis=0)

    def score(self, images: Tensor, labels: Tensor, *, rounds: int = SCORING_PATHS) -> Scores:
        """Have the engine judge the images. Each gets fresh paths of its own, which keeps them independent."""
        if self.paths is None:
            return scores_of(self._outputs(images, labels), labels.numpy())
        scores = []
        for _ in range(rounds):
            paths = np.array([self.paths.draw(self.rng) for _ in images])
            scores.append(scores_of(self.engine.run_each(images.numpy(), paths), labels.numpy()))
        return np.mean(scores, axis=0)

    def _outputs(self, images: Tensor, labels: Tensor, path: EulerPath | None = None) -> Logits:
        """Run the engine. For rows of labels, the outputs are moved so that a label is on above zero."""
        outputs = self.engine.run(images.numpy(), path)
        return outputs if labels.ndim == 1 else outputs - self.threshold


def first_alike(models: Sequence[ModelUnderTest]) -> dict[ModelUnderTest, ModelUnderTest]:
    """Map each model to the first that is the same file, fed alike, on the same engine, as `fp32` often is."""
    first: dict[object, ModelUnderTest] = {}
    keys = {m: (m.identity, type(m.engine), m.engine.runs_on) for m in models if m.identity and not m.paths}
    return {model: first.setdefault(keys.get(model, model), model) for model in models}
