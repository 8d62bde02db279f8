"""The checks that a verdict rests on, and running all of them on one chunk of images."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...runtime.verdict import Check
from ..models.model import ModelUnderTest, originals
from ..options import Options
from . import adversarial, clean, corruption
from .job import Job, Pace
from .results import CheckResults, Results


@dataclass(frozen=True)
class CheckPart:
    name: Check
    measure: Callable[[Job], Sequence[CheckResults]]
    """One result for each of the job's models."""
    seconds_an_image: Callable[[Job, Sequence[Pace]], float]
    by_class: bool
    """Whether each class is held to it by itself too."""


CHECKS = (
    CheckPart("clean", clean.measure, clean.seconds_an_image, by_class=True),
    CheckPart("corruption", corruption.measure, corruption.seconds_an_image, by_class=False),
    CheckPart("adversarial", adversarial.measure, adversarial.seconds_an_image, by_class=True),
)
CLASS_CHECKS: tuple[Check, ...] = tuple(check.name for check in CHECKS if check.by_class)


def measure(job: Job) -> list[Results]:
    """All randomness follows from the audit's seed and the chunk, so a resumed audit ends as an unbroken one would."""
    same = originals(job.models)
    distinct = list(dict.fromkeys(same.values()))
    own, *paths = np.random.SeedSequence([job.options.seed, int(job.chunk.indices[0])]).spawn(1 + len(distinct))
    job = replace(job, models=list(map(ModelUnderTest.seeded, distinct, paths)), seed=int(own.generate_state(1)[0]))
    found = {check.name: check.measure(job) for check in _wanted(job.options)}
    fields = ({name: each[distinct.index(original)] for name, each in found.items()} for original in same.values())
    return [Results.model_validate({"labels": job.chunk.labels.numpy(), **each}) for each in fields]


def seconds_an_image(job: Job) -> float:
    """An estimate, from a timed trial of each model."""
    paces = []
    for model in job.models:
        score = partial(model.score, job.chunk.images, job.chunk.labels, rounds=1)
        score()  # An engine's first call may compile its graph.
        start, accuracy = time.perf_counter(), float(score().mean())
        paces.append(Pace((time.perf_counter() - start) / len(job.chunk), accuracy))
    return sum(check.seconds_an_image(job, paces) for check in _wanted(job.options))


def _wanted(options: Options) -> list[CheckPart]:
    """Clean accuracy is measured even where the verdict does not rest on it."""
    return [check for check in CHECKS if check.name in ("clean", *options.terms.checks)]
