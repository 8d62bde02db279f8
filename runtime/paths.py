"""The paths of a model that picks one of several dynamics at each Euler step."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from .schema import Record

__all__ = ["EulerPath", "Paths", "draw_path"]

EulerPath = NDArray[np.int64]
"""For each Euler step, the index of the dynamic function that it uses."""


class Paths(Record):
    """APODE's paths: how to draw one, and those that the fixed variants unroll."""

    steps: int = Field(ge=1, le=1000)
    probabilities: tuple[Annotated[float, Field(ge=0, le=1)], ...]
    seed: int
    masks: tuple[tuple[int, ...], ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> "Paths":
        if abs(sum(self.probabilities) - 1) > 1e-9:
            raise ValueError("the probabilities do not add up to 1")
        functions = set(range(len(self.probabilities)))
        if any(len(mask) != self.steps or not set(mask) <= functions for mask in self.masks):
            raise ValueError("a mask does not choose one function for each step")
        return self

    @property
    def first(self) -> EulerPath:
        return np.array(self.masks[0], np.int64)

    def draw(self, rng: np.random.Generator) -> EulerPath:
        return draw_path(self.probabilities, self.steps, rng)

    def on_grid(self, steps: int | None) -> "Paths":
        """Return the paths on a coarser grid, where each step takes a mask's choice at the time when it starts."""
        if steps is None:
            return self
        masks = tuple(tuple(mask[step * self.steps // steps] for step in range(steps)) for mask in self.masks)
        return self.model_copy(update={"steps": steps, "masks": masks})


def draw_path(probabilities: tuple[float, ...], steps: int, rng: np.random.Generator) -> EulerPath:
    return rng.choice(len(probabilities), steps, p=probabilities).astype(np.int64)
