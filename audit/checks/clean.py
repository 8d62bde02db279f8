"""The clean check: the images as they are."""

from collections.abc import Sequence

from ..models.model import SCORING_PATHS
from .job import Job, Pace
from .results import AnswerResults


def measure(job: Job) -> list[AnswerResults]:
    judged = (model.judge(job.chunk.images, job.chunk.labels) for model in job.models)
    return [AnswerResults(scores=scores, answers=answers) for scores, answers in judged]


def seconds_an_image(job: Job, paces: Sequence[Pace]) -> float:
    return sum(
        pace.seconds_an_image * model.draws(SCORING_PATHS) for model, pace in zip(job.models, paces, strict=True)
    )
