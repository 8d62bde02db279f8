"""Reasons to withhold a PASS that the numbers alone would give."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..perturb import Threat, paper_pgd
from ..perturb.losses import Model, log_odds_of_error, loss_gradient
from ..runtime.errors import InputError
from ..runtime.probes import TOLERANCE
from ..runtime.verdict import Terms, paired_drop
from .sampling import Chunk
from .subject import Subject
from .tally import SIGN, Tally

INPUT_STEP = 1 / 255

_SLACK = 0.01
"""The share of images on which an attack may falter before it is distrusted."""
_LEAST_DELIVERED = 0.05
_ENOUGH_TO_TELL = 10

_SIGNS = {
    "dead gradients": "{} has zero or non-finite gradients on {:.0%} of the images",
    "one step beats many": "one attack step beats many on {}, by {:.1%}, a sign of masked gradients",
    "loss still falling": "the attack on {} was still gaining when it ended, on {:.1%} of the images",
    "twin only": "examples that fool the twin of {} do not fool its engine, on {:.1%} of the images",
    "square wins": "a search without gradients beats those with them on {}, by {:.1%}, a sign of masked gradients",
    "transfer wins": "examples made for another model beat those made for {}, by {:.1%}, a sign of masked gradients",
}


def near_chance(accuracy: float, classes: int) -> bool:
    return accuracy < 1 / classes + 0.1 * (1 - 1 / classes)


def check_preprocessing(name: str, scores: NDArray[np.float64], classes: int) -> None:
    """Stop early on a third-party model that is no better than guessing."""
    if len(scores) >= _ENOUGH_TO_TELL and near_chance(scores.mean(), classes):
        raise InputError(
            f"{name} is right on only {scores.mean():.0%} of {len(scores)} images, which is near chance: the likely "
            f"cause is its preprocessing (--mean, --std, --layout), or else the order of its classes (--classes)"
        )


def about_the_question(reference: Tally, terms: Terms, classes: int) -> Iterator[str]:
    """Ways in which "no worse than the reference" would be true and mean nothing."""
    if near_chance(clean := reference["clean"].mean(), classes):
        yield f"the reference is near chance on this data ({clean:.1%}): check that the data fits the model"
    kind, check = ("clean", "clean") if terms.eps is None else ("robust", "adversarial")
    if (accuracy := reference[check].mean()) < 5 * terms.max_drop:
        yield (
            f"the reference's {kind} accuracy ({accuracy:.1%}) is under five times the allowed drop, "
            f"so there is too little to lose"
        )
    # People type 1/255 as 0.0039, which is near enough unless pixels can only move by whole steps.
    if terms.eps is not None and terms.eps < INPUT_STEP * (1 - 1e-4 if terms.pixels == "uint8" else 0.99):
        yield "eps is below 1/255, the step between two pixel values"


def about_the_twin(subject: Subject, trial: Chunk) -> Iterator[str]:
    """Tried on a few images before the audit proper."""
    if subject.twin is None:
        return
    path = subject.draw_paths(1)[0]
    images, labels = trial.images.to(subject.device), trial.labels.to(subject.device)
    found, expected = subject.twin.output(images, path), subject.engine.run(trial.images.numpy(), path)
    # One value that rounds the other way can tip a single image's softmax, so a quarter of them may be further off.
    errors = np.nan_to_num(np.abs(found - expected).max(axis=1) / max(1.0, np.abs(expected).max()), nan=1)
    if (error := np.quantile(errors, 1 if subject.precision == "fp32" else 0.75)) > TOLERANCE[subject.precision]:
        yield f"the twin of {subject.name} does not match its engine: their outputs differ by {error:.1%}"

    if _delivered(subject.differentiable(path), images, labels) < _LEAST_DELIVERED:
        yield f"the gradients of {subject.name} say little about how it responds to a step, a sign that they are masked"
    # With no random start: that alone would leave nothing of the image.
    survivors = subject.score(paper_pgd(subject.differentiable(), images, labels, Threat(1)).cpu(), trial.labels)
    if paired_drop(survivors, 0).lower > max(0.05, 1 / subject.engine.classes):
        yield (
            f"{subject.name} keeps {survivors.mean():.0%} accuracy when the attack may change every pixel at will, "
            f"a sign of masked gradients"
        )


def _delivered(model: Model, images: Tensor, labels: Tensor) -> float:
    """The share of the promised rise in loss that a step along the gradient delivers, at the best of three sizes."""
    loss = partial(log_odds_of_error, labels=labels)
    gradient, (logits,) = loss_gradient(model, images, loss)
    shares = []
    for levels in (1, 4, 16):
        change = (images + levels * INPUT_STEP * gradient.sign()).clamp(0, 1) - images
        with torch.no_grad():
            shares.append((loss(model(images + change)) - loss(logits)).sum() / (gradient * change).sum())
    return float(torch.stack(shares).max())  # NaN if the gradients are dead, which has a sign of its own.


def about_the_attack(model: str, tally: Tally) -> Iterator[str]:
    """Signs that an attack failed, which is not the same as the model being robust."""
    for sign, shown in tally.under(SIGN).items():
        if shows(sign, shown):
            yield _SIGNS[sign].format(model, shown.mean())


def shows(sign: str, shown: NDArray[np.float64]) -> bool:
    """A dead gradient is a fact. The other signs can also come about by chance."""
    return shown.mean() > _SLACK and (sign == "dead gradients" or paired_drop(shown, 0).lower > _SLACK)
