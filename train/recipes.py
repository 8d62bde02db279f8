"""How a model is trained."""

import math
from typing import Literal

from pydantic import Field

from ..runtime.schema import Record

Optimizer = Literal["adam", "sgd", "muon"]
Schedule = Literal["steps", "cosine", "one-cycle"]
Augmentation = Literal["noise", "crop-flip-rotate", "crop-rotate", "crop-flip", "none"]
Method = Literal["pgd", "trades"]


class Recipe(Record):
    optimizer: Optimizer
    learning_rate: float = Field(gt=0)
    schedule: Schedule
    weight_decay: float = Field(default=5e-4, ge=0)
    batch_size: int = Field(ge=1)
    epochs: int = Field(ge=1)
    augmentation: Augmentation
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    adversarial: float | None = Field(default=None, gt=0, lt=1)
    """The L-infinity eps of adversarial training. The next three say how it is done."""
    method: Method = "pgd"
    attack_steps: int = Field(default=7, ge=1, le=1000)
    beta: float = Field(default=6, gt=0)
    """TRADES's weight on agreement between an image and its example."""

    def rate_at(self, done: float) -> float:
        """Return the learning rate once the share `done` of the training is over."""
        if self.schedule == "steps":
            return self.learning_rate * 0.2 ** sum(done >= share for share in (0.3, 0.6, 0.9))
        if self.schedule == "cosine":
            return self.learning_rate * (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * min(0.04 + 0.96 * done / 0.2, (1 - done) / 0.8)
