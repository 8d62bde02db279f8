"""Each image's worst example on one model. Every proposal is clipped to the threat and judged by the engine."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...perturb import DrawnPatches, Threat
from ...runtime.images import Batch
from ...runtime.patches import PatchSearch, try_patches
from ...runtime.paths import EulerPath
from ..models.model import ModelUnderTest, Scores
from .efforts import AttackName

COMPARING_PATHS = 4


class WorstExamples:
    def __init__(self, model: ModelUnderTest, images: Tensor, labels: Tensor, threat: Threat) -> None:
        self.model, self.images, self.labels, self.threat = model, images, labels, threat
        self.paths = model.draw_paths(COMPARING_PATHS)
        self.examples = images.clone()
        self.found_by = np.full(len(images), "none", "U16")
        self.scores, self.margins = model.compare(images, labels, self.paths)
        self._slack = 0.1 * np.median(np.abs(self.margins)) if model.paths else 0

    @property
    def unbroken(self) -> NDArray[np.bool_]:
        """The images still to break. A random model that is only just wrong on these few paths is right on others."""
        return (self.scores > 0) | (self.margins > -self._slack)

    def standing(self) -> Tensor:
        """List the rows that are worth attacking."""
        return torch.from_numpy(np.flatnonzero(self.unbroken))

    def searched(
        self, rows: Tensor, start: Tensor, patches: DrawnPatches, path: EulerPath | None, *, most_at_once: int = 1
    ) -> Tensor:
        """Try patches on the engine itself, and return the proposals that they lead to from `start`."""
        engine, threat, labels = self.model.engine, self.threat, self.labels[rows]
        arrays = (each.contiguous().numpy() for each in (self.images[rows], start, labels, *patches))
        threshold, length = self.model.threshold * (labels.ndim == 2), threat.radius if threat.norm == "l2" else None
        search = partial(PatchSearch, *arrays, most_at_once=most_at_once, path=path, threshold=threshold)
        if not (threat.uint8 and threat.norm == "l2"):
            return torch.from_numpy(engine.search(search(on_grid=threat.uint8, length=length)))

        def admit(proposals: Batch, images: Batch) -> Batch:
            """Only `Threat` can round to the grid without leaving an L2 ball, so this loop stays on this machine."""
            return threat.admit(torch.from_numpy(proposals), torch.from_numpy(images)).numpy()

        return torch.from_numpy(try_patches(engine.run, search(), admit))

    def offer(self, attack: AttackName, rows: Tensor, proposals: Tensor) -> tuple[Tensor, Scores]:
        """Keep the proposals that do more harm. A row may come several times. Returns them as admitted, and scored."""
        examples = self.threat.admit(proposals.cpu(), self.images[rows])
        scores, margins = self.model.compare(examples, self.labels[rows], self.paths)
        for row, example, score, margin in zip(rows.tolist(), examples, scores, margins, strict=True):
            known = self.scores[row], self.margins[row]
            # Behind a quantized softmax, every example that fails to fool the model looks alike.
            if (score, margin) < known or ((score, margin) == known and self.found_by[row] == "none"):
                self.examples[row], self.found_by[row] = example, attack
                self.scores[row], self.margins[row] = score, margin
        return examples, scores
