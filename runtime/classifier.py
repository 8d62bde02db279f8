"""The Python interface for prediction: `load(bundle).predict(images)`."""

import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .bundle import Bundle
from .engines import Engine, Logits
from .errors import InputError
from .images import Batch, Images, batches
from .paths import EulerPath
from .records import Choice, choose_engine


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probabilities: NDArray[np.float32]


class Classifier:
    """One variant of a bundle on one engine. Made by `load`."""

    def __init__(self, bundle: Bundle, choice: Choice, engine: Engine, seed: int | None) -> None:
        self.variant = choice.variant
        self.reason = choice.reason
        self.engine = engine
        self.classes = bundle.manifest.classes
        self.input = bundle.manifest.input
        self.sha256 = bundle.variant(choice.variant).sha256
        self._probabilities = bundle.probabilities
        self._paths = bundle.paths_of(choice.variant)
        self._seeded = None if seed is None else np.random.default_rng(seed)

    def logits(self, images: Images) -> Logits:
        """Return one row of logits for each image. `images` is anything that `predict` takes."""
        path = self._draw_path()
        rows = [self.engine.run(batch, path) for batch in batches(images, self.input, self.engine.max_batch)]
        logits = np.concatenate(rows) if rows else np.empty((0, len(self.classes)), np.float32)
        if not np.isfinite(logits).all():
            raise InputError(f"{self.variant} overflowed on these images: its logits are not finite")
        return logits

    def predict(self, images: Images) -> list[Prediction]:
        """Classify an NHWC array (uint8, or float in [0, 1]), a file, a Pillow image, or a list of images."""
        return self.interpret(self.logits(images))

    def run(self, batch: Batch) -> Logits:
        """Return the logits for a batch that is already in the graph's form. Nothing is checked."""
        return self.engine.run(batch, self._draw_path())

    def interpret(self, logits: Logits) -> list[Prediction]:
        probabilities = self._probabilities(logits)
        indices = logits.argmax(axis=1).tolist()
        return [Prediction(i, self.classes[i], row) for i, row in zip(indices, probabilities, strict=True)]

    def _draw_path(self) -> EulerPath | None:
        # Fresh entropy for each call: forked workers would otherwise share one stream of paths.
        return self._paths.draw(self._seeded or np.random.default_rng()) if self._paths else None


def load(
    bundle: str | os.PathLike[str],
    *,
    variant: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
    save_memory: bool = False,
    seed: int | None = None,
) -> Classifier:
    """Open a bundle for prediction.

    The bundle's audits choose the `variant` and the `backend` that are not given.
    `seed` makes a random model's paths repeatable,
    and so predictable to an attacker: leave it out in production.
    """
    opened = Bundle.open(bundle)
    if variant:
        engine_type, choice = opened.backend_for([variant], backend), Choice(variant, "asked for")
    else:
        engine_type, choice = choose_engine(opened, backend)
    return Classifier(
        opened, choice, opened.open_engine(choice.variant, engine_type, threads=threads, save_memory=save_memory), seed
    )
