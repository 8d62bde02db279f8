"""What the checks found for one model. Every array has a row for each image."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from ...runtime.verdict import Check, Drop, paired_drop
from ..attacks.efforts import AttackName
from ..attacks.signs import Sign
from ..models.model import Scores


class _Rows(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)


class CheckResults(_Rows):
    scores: Scores
    """Those that the verdict rests on."""

    @property
    def at_best(self) -> Scores:
        """With only the engine's own errors counted."""
        return self.scores


class AnswerResults(CheckResults):
    answers: NDArray[np.int64]


class CorruptionResults(CheckResults):
    cells: NDArray[np.float32]
    """Scores by image, corruption and severity. NaN where that copy was not drawn."""


class AttackResults(AnswerResults):
    within_reach: NDArray[np.bool_]
    """Images that the engine got right, and that count as lost since the attack on its rounding was closing in."""
    met_workaround: NDArray[np.bool_]
    """Images that met the slower attacks, for masked gradients."""
    found_by: NDArray[np.str_]
    after: dict[AttackName, Scores] = {}
    """The score once that attack and all earlier ones have run."""
    alone: dict[AttackName, Scores] = {}
    signs: dict[Sign, Scores] = {}
    examples: NDArray[Any] | None = None
    """Only for a single chunk. They stay on disk, so that memory does not grow with the sample."""

    @property
    def at_best(self) -> Scores:
        return self.scores + self.within_reach


class Results(_Rows):
    labels: NDArray[np.int64]
    clean: AnswerResults
    corruption: CorruptionResults | None = None
    adversarial: AttackResults | None = None

    def __getitem__(self, check: Check) -> CheckResults:
        return getattr(self, check)

    def mean(self, check: Check) -> float | None:
        return None if getattr(self, check) is None else float(self[check].scores.mean())

    def as_arrays(self) -> dict[str, NDArray[Any]]:
        return dict(_flattened(self.model_dump(exclude_none=True)))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Results":
        fields: dict[str, Any] = {}
        for path, array in arrays.items():
            *outer, name = path.split("/")
            inner = fields
            for part in outer:
                inner = inner.setdefault(part, {})
            inner[name] = array
        return cls.model_validate(fields)

    @classmethod
    def joined(cls, parts: Sequence["Results"]) -> "Results":
        arrays = [part.as_arrays() for part in parts]
        names = [name for name in arrays[0] if name != "adversarial/examples"]
        return cls.from_arrays({name: np.concatenate([each[name] for each in arrays]) for name in names})


def _flattened(fields: Mapping[str, Any], *outer: str) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, value in fields.items():
        yield from _flattened(value, *outer, name) if isinstance(value, dict) else [("/".join([*outer, name]), value)]


def drop_between(
    reference: CheckResults, candidate: CheckResults, alpha: float, rows: NDArray[np.bool_] | slice = slice(None)
) -> Drop:
    """An image that only counts as lost widens the bounds: it can neither bring about a FAIL nor help to a PASS."""
    theirs, ours = reference.scores[rows], candidate.scores[rows]
    return Drop(
        mean=float((theirs - ours).mean()),
        lower=paired_drop(theirs, candidate.at_best[rows], alpha=alpha).lower,
        upper=paired_drop(reference.at_best[rows], ours, alpha=alpha).upper,
    )
