"""How each model is sized and trained."""

import math
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from ..runtime.errors import InputError
from ..runtime.schema import Record
from .models import ApodeConfig, DccEcnnConfig, ModelConfig


class Recipe(Record):
    optimizer: Literal["adam", "sgd"]
    learning_rate: float = Field(gt=0)
    schedule: Literal["steps", "cosine", "one-cycle"]
    weight_decay: float = Field(default=5e-4, ge=0)
    batch_size: int = Field(ge=1)
    epochs: int = Field(ge=1)
    augmentation: Literal["noise", "crop-flip-rotate", "none"]

    def rate_at(self, done: float) -> float:
        """The learning rate once that share of the training is done."""
        if self.schedule == "steps":
            return self.learning_rate * 0.2 ** sum(done >= share for share in (0.3, 0.6, 0.9))
        if self.schedule == "cosine":
            return self.learning_rate * (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * min(0.04 + 0.96 * done / 0.2, (1 - done) / 0.8)


@dataclass(frozen=True)
class Preset:
    config: ModelConfig
    recipe: Recipe
    image_budget: int | None = None
    """On a large data set, stop after the epoch that has shown the model this many images."""

    def recipe_for(self, images: int) -> Recipe:
        if self.image_budget is None:
            return self.recipe
        epochs = min(self.recipe.epochs, math.ceil(self.image_budget / images))
        return self.recipe.model_copy(update={"epochs": epochs})


PRESETS = {
    "apode": {
        "small": Preset(
            ApodeConfig(channels=32, groups=8, downsamplings=2),
            Recipe(
                optimizer="adam",
                learning_rate=0.01,
                schedule="one-cycle",
                batch_size=64,
                epochs=40,
                augmentation="noise",
            ),
            image_budget=120_000,
        ),
        "paper": Preset(
            ApodeConfig(),
            Recipe(
                optimizer="adam",
                learning_rate=0.001,
                schedule="steps",
                batch_size=128,
                epochs=100,
                augmentation="noise",
            ),
        ),
    },
    "dcc-ecnn": {
        "small": Preset(
            DccEcnnConfig(growth=16, depths=(3, 4, 5)),
            Recipe(
                optimizer="sgd",
                learning_rate=0.1,
                schedule="one-cycle",
                batch_size=64,
                epochs=40,
                augmentation="crop-flip-rotate",
            ),
            image_budget=400_000,
        ),
        "paper": Preset(
            DccEcnnConfig(),
            Recipe(
                optimizer="sgd",
                learning_rate=0.1,
                schedule="cosine",
                batch_size=128,
                epochs=200,
                augmentation="crop-flip-rotate",
            ),
        ),
    },
}


def find_preset(model: str, preset: str) -> Preset:
    if model not in PRESETS:
        raise InputError(f"there is no model {model!r}; choose from: {', '.join(PRESETS)}")
    if preset not in PRESETS[model]:
        raise InputError(f"there is no preset {preset!r}; choose from: {', '.join(PRESETS[model])}")
    return PRESETS[model][preset]
