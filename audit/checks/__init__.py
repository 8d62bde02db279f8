"""The checks that a verdict rests on, and running all of them on one chunk of images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.terms import ON_LABELS, CheckName, wording
from ..models.model import ModelUnderTest, first_alike
from .check import Check, Job, Pace, Rows


def check_named(name: CheckName) -> Check:
    return import_module(f".{name.removesuffix(ON_LABELS)}", __name__).CHECK


@dataclass(frozen=True)
class Results:
    """What the checks found for one model."""

    labels: NDArray[np.int64]
    checks: Mapping[CheckName, Rows]

    def __getitem__(self, check: CheckName) -> Any:
        return self.checks[check]

    @property
    def means(self) -> dict[CheckName, float]:
        return {check: float(rows.scores.mean()) for check, rows in self.checks.items()}

    def as_arrays(self) -> dict[str, NDArray[Any]]:
        fields = {check: rows.model_dump(exclude_none=True) for check, rows in self.checks.items()}
        return dict(_flattened({"labels": self.labels, **fields}))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Results":
        fields: dict[str, Any] = {}
        for path, array in arrays.items():
            *outer, name = path.split("/")
            inner = fields
            for part in outer:
                inner = inner.setdefault(part, {})
            inner[name] = array
        labels = fields.pop("labels")
        return cls(labels, {check: check_named(check).rows.model_validate(rows) for check, rows in fields.items()})

    @classmethod
    def joined(cls, parts: Sequence["Results"]) -> "Results":
        arrays = [part.as_arrays() for part in parts]
        names = [name for name in arrays[0] if not name.endswith("/examples")]
        return cls.from_arrays({name: np.concatenate([each[name] for each in arrays]) for name in names})


def measure(job: Job, earlier: Results | None = None) -> list[Results]:
    """Run each check on each model. `earlier` has the reference's results, if it has been measured on this chunk.

    All randomness follows from the audit's seed and the chunk, so a resumed audit ends as an unbroken one would.
    """
    same, terms, found = first_alike(job.models), job.options.terms, dict[CheckName, Sequence[Rows]]()
    distinct = list(dict.fromkeys(same.values()))
    if earlier and len(distinct) == 1:
        return [earlier] * len(same)
    own, *paths = np.random.SeedSequence([job.options.seed, int(job.chunk.indices[0])]).spawn(1 + len(distinct))
    job = replace(job, models=list(map(ModelUnderTest.seeded, distinct, paths)), seed=int(own.generate_state(1)[0]))
    decisions = job.models[0].decisions(job.chunk.images) if terms.multi_label else job.chunk.labels
    for name in terms.measured:
        part = replace(job, chunk=replace(job.chunk, labels=decisions)) if name.endswith(ON_LABELS) else job
        if earlier and not wording(name).attacks:  # Only an attack on the candidate can change what the reference did.
            found[name] = [earlier[name], *check_named(name).measure(replace(part, models=job.models[1:]))]
        else:
            found[name] = check_named(name).measure(replace(part, earlier=earlier and earlier[name]))
    columns = (distinct.index(model) for model in same.values())
    return [Results(job.chunk.labels.numpy(), {name: found[name][column] for name in found}) for column in columns]


def seconds_an_image(job: Job) -> float:
    """Estimate the time of `measure`, from a timed trial of each model."""
    paces = []
    for model in job.models:
        size, accuracy = 1 if model.paths else len(job.chunk), model.score(job.chunk.images, job.chunk.labels, rounds=1)
        (call,) = model.engine.time_turn(job.chunk.shape, model.paths, size=size, seconds=0, most=1, number=0)
        paces.append(Pace(call / 1000 / size, float(accuracy.mean())))
    return sum(check_named(name).seconds_an_image(job, paces) for name in job.options.terms.measured)


def _flattened(fields: Mapping[str, Any], *outer: str) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, value in fields.items():
        yield from _flattened(value, *outer, name) if isinstance(value, dict) else [("/".join([*outer, name]), value)]
