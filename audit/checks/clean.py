"""The clean check: the images as they are."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...runtime.images import Pixels
from ...runtime.terms import ON_LABELS, CheckName, Terms
from ...runtime.verdict import paired_drop
from .check import GROSS, Check, Collapse, Job, Rows, class_collapse


class Clean(Check):
    def measure(self, job: Job) -> list[Rows]:
        judged = (model.judge(job.chunk.images, job.chunk.labels) for model in job.models)
        return [Rows(scores=scores, answers=answers) for scores, answers in judged]

    def images(self, job: Job) -> Iterator[Pixels]:
        yield job.chunk.pixels

    def collapses(
        self, name: CheckName, reference: Any, candidate: Any, classes: Sequence[str], terms: Terms, alpha: float
    ) -> Iterator[Collapse]:
        """Hold each label by itself to the reference's decisions, both where it is on and where it is off."""
        for state, other in (("on", "off"), ("off", "on")) if name.endswith(ON_LABELS) else ():
            theirs, limit, shared = reference.answers == (state == "on"), terms.max_drop, alpha / 2 / len(classes)
            counts, flipped = theirs.sum(axis=0), theirs & (candidate.answers != reference.answers)
            for label in np.flatnonzero(flipped.sum(axis=0) > (limit + GROSS) * counts).tolist():
                drop = paired_drop(1, kept := ~flipped[theirs[:, label], label], alpha=shared)
                fall = f"where the reference has the label {classes[label]} {state}, it has it {other}"
                yield from class_collapse(name, f"{fall} {drop.mean:.1%} of the time", drop, len(kept), limit, shared)


CHECK = Clean()
