"""What a check is, what it is given, and what it finds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from scipy import stats

from ...datasets import CifarC
from ...runtime.images import Pixels
from ...runtime.terms import CheckName, Terms
from ...runtime.verdict import Drop, paired_drop
from ..attacks.signs import UNSETTLING, Sign
from ..models.model import ModelUnderTest, Scores
from ..options import Options
from ..sampling import Chunk

GROSS = 0.2
_ALARMING = 0.5


class Rows(BaseModel):
    """What one check found for one model. Every array has a row for each image."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    scores: Scores
    """Those that the verdict rests on."""
    answers: NDArray[Any] | None = None
    """The top class, or each label's decision."""
    signs: dict[Sign, Scores] = {}
    examples: NDArray[Any] | None = None
    """The images that were scored, if each model has its own. Only for one chunk, so that memory does not grow."""

    @property
    def at_best(self) -> Scores:
        """The scores with only the engine's own errors counted."""
        return self.scores

    @property
    def unsettled(self) -> NDArray[np.bool_]:
        """The images that keep their score although the attack on them did not run its course."""
        return np.any([self.signs.get(sign, np.zeros(len(self.scores))) > 0 for sign in UNSETTLING], axis=0)


@dataclass(frozen=True)
class Job:
    """One chunk to measure some models on, the reference first."""

    models: Sequence[ModelUnderTest]
    chunk: Chunk
    options: Options
    seed: int = 0
    """The chunk's own."""
    cifar10_c: CifarC | None = None
    announce: Callable[[ModelUnderTest, str], None] = lambda model, stage: None
    earlier: Rows | None = None
    """What this check found for the reference before. A screen measures its reference only once."""
    made: dict[object, list[Pixels]] = field(default_factory=dict)
    """Where a check keeps the images that it made of the chunk, for a screen's next candidate."""


@dataclass(frozen=True)
class Pace:
    """A model's first, timed run on a few images."""

    seconds_an_image: float
    accuracy: float


@dataclass(frozen=True)
class Collapse:
    """A loss in a part of the sample that the mean hides. It is a FAIL, or else it withholds a PASS."""

    check: CheckName
    reason: str
    fails_below: float
    """It is proven against any lower limit."""
    gross: bool = True
    """Whether it was measured beyond the limit, so that more images would likely prove it."""


class Check(ABC):
    """One way to score images. Each has a file here that defines `CHECK`, and a row in `runtime/terms.py`."""

    rows: ClassVar[type[Rows]] = Rows
    by_class: ClassVar[bool] = True
    """Whether each class is held to it by itself too."""

    @abstractmethod
    def measure(self, job: Job) -> Sequence[Rows]:
        """Score the chunk for each of the job's models."""

    def seconds_an_image(self, job: Job, paces: Sequence[Pace]) -> float:
        """Estimate the time of `measure`."""
        return sum(pace.seconds_an_image for pace in paces)

    def images(self, job: Job) -> Iterator[Pixels]:
        """Yield each version of the chunk that all the models are scored on."""
        yield from ()

    def credited(self, reference: Any, candidate: Any, alpha: float) -> Rows:
        """Take out of the candidate's rows any gains that must not pay for its losses."""
        return candidate

    def collapses(
        self, name: CheckName, reference: Any, candidate: Any, classes: Sequence[str], terms: Terms, alpha: float
    ) -> Iterator[Collapse]:
        """Find the losses that only this check can see. They share `alpha`."""
        yield from ()

    def figures(self, rows: Any, reference: Any) -> dict[str, Any]:
        """Fill in this check's own fields of a `Measurement`."""
        return {}


def drop_between(reference: Rows, candidate: Rows, alpha: float, part: NDArray[np.bool_] | slice = slice(None)) -> Drop:
    """Bound the drop. An image that only counts as lost widens the bounds, and so helps neither a FAIL nor a PASS."""
    theirs, ours = reference.scores[part], candidate.scores[part]
    return Drop(
        mean=float((theirs - ours).mean()),
        lower=paired_drop(theirs, candidate.at_best[part], alpha=alpha).lower,
        upper=paired_drop(reference.at_best[part], ours, alpha=alpha).upper,
    )


def class_collapse(check: CheckName, fall: str, drop: Drop, images: int, limit: float, alpha: float) -> list[Collapse]:
    """Judge the drop of one class or label, which `fall` words. It may lose `GROSS` more than the limit."""
    alarming = drop.mean >= _ALARMING and stats.binom.sf(drop.mean * images - 0.5, images, limit) < alpha
    collapse = Collapse(check, f"{fall} on {images:,} images", drop.lower - GROSS)
    return [collapse] if collapse.fails_below > limit or alarming else []
