"""Reasons to withhold a PASS that the numbers alone would give."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..perturb import Threat, fgsm
from ..perturb.losses import Model, log_odds_of_error, loss_gradient
from ..runtime.probes import TOLERANCE
from ..runtime.verdict import Terms, paired_drop
from .sampling import Chunk
from .subject import Subject
from .tally import SIGN, WITHIN_REACH, Tally, drop_between

INPUT_STEP = 1 / 255
LEAST_TO_LOSE = 0.1
"""A reference with less robust accuracy than this has none to speak of."""

_SLACK = 0.01
"""The share of images on which an attack may falter before it is distrusted."""
_LEAST_DELIVERED = 0.05
_GAIN_ALPHA = 0.02

_SIGNS = {
    "dead gradients": "{} has zero or non-finite gradients on {:.0%} of the images",
    "one step beats many": "one attack step beats many on {}, by {:.1%}, a sign of masked gradients",
    "loss still falling": "the attack on {} was still gaining when it ended, on {:.1%} of the images",
    "twin only": "examples that fool the twin of {} do not fool its engine, on {:.1%} of the images",
    "square wins": "a search without gradients beats those with them on {}, by {:.1%}, a sign of masked gradients",
    "workaround wins": "slower attacks beat the usual ones on {}, by {:.1%}, a sign of masked gradients",
    "rounding helps": "{} withstands the attack on {:.1%} of the images where its own float form is fooled, and "
    "rounding cannot add robustness",
    "transfer wins": "examples made for another model beat those made for {}, by {:.1%}, a sign of masked gradients",
}


def near_chance(accuracy: float, classes: int) -> bool:
    return accuracy < 1 / classes + 0.1 * (1 - 1 / classes)


def smallest_eps(threat: Threat, values: int) -> float:
    """The least that means anything for an image of so many values. In L2, half a grey level in each of them."""
    return INPUT_STEP * (1 if threat.norm == "linf" else max(1, values**0.5 / 2))


def is_smallest(threat: Threat, values: int) -> bool:
    return threat.eps <= 1.01 * smallest_eps(threat, values)


def about_the_eps(threat: Threat, values: int) -> Iterator[str]:
    # People type 1/255 as 0.0039, which is near enough unless pixels can only move by whole steps.
    if threat.eps < (least := smallest_eps(threat, values)) * (1 - 1e-4 if threat.uint8 else 0.99):
        if threat.norm == "linf":
            yield "eps is below 1/255, the step between two pixel values"
        else:
            yield f"eps is below {least:.3g}, a change that saving an image of this size in 8 bits could make"


def about_the_question(reference: Tally, terms: Terms, classes: int) -> Iterator[str]:
    """Ways in which "no worse than the reference" would be true and mean nothing.

    None depends on the allowed drop, or a stricter limit could pass what a looser one does not.
    """
    if near_chance(clean := reference["clean"].mean(), classes):
        yield f"the reference is near chance on this data ({clean:.1%}): check that the data fits the model"
    if terms.eps is not None and (robust := reference["adversarial"].mean()) < LEAST_TO_LOSE:
        yield too_little(robust)


def too_little(robust: float) -> str:
    return (
        f"the reference keeps only {robust:.1%} at this eps, so there is too little to lose: "
        f"give another --eps, or leave the attack out with --checks clean,corruption"
    )


def about_the_gain(reference: Subject, candidate: Subject, tallies: Mapping[Subject, Tally]) -> Iterator[str]:
    if (
        candidate.made_from_reference
        and candidate.rounds
        and not reference.rounds
        and WITHIN_REACH in tallies[candidate]
    ):
        gain = drop_between(tallies[candidate], tallies[reference], "adversarial", _GAIN_ALPHA)
        if gain.lower > 0:
            yield (
                f"{candidate.name} looks {100 * gain.mean:.1f} points more robust than {reference.name}, and rounding "
                f"cannot add robustness: either the attack failed, or that is not its float form"
            )


def about_the_twin(subject: Subject, trial: Chunk, batch: int) -> Iterator[str]:
    """Tried on a few images before the audit proper."""
    if subject.twin is None:
        return
    path, device = subject.draw_paths(1)[0], subject.device
    parts = list(zip(trial.images.to(device).split(batch), trial.labels.to(device).split(batch), strict=True))
    found = np.concatenate([subject.twin.output(images, path) for images, _ in parts])
    expected = subject.engine.run(trial.images.numpy(), path)
    errors = np.nan_to_num(np.abs(found - expected).max(axis=1) / max(1.0, np.abs(expected).max()), nan=1)
    precision = "int8" if subject.twin.rounds else subject.precision
    # One value that rounds the other way can tip a single image's softmax, so a quarter of them may be further off.
    if (error := np.quantile(errors, 1 if precision == "fp32" else 0.75)) > TOLERANCE[precision]:
        yield f"the twin of {subject.name} does not match its engine: their outputs differ by {error:.1%}"

    delivered, promised = torch.stack([_rises(subject.differentiable(path), *part) for part in parts]).sum(dim=0).T
    if (delivered / promised).max() < _LEAST_DELIVERED:  # NaN if the gradients are dead, which has a sign of its own.
        yield f"the gradients of {subject.name} say little about how it responds to a step, a sign that they are masked"

    survivors = np.concatenate([_survive_without_limit(subject, *part) for part in parts])
    if paired_drop(survivors, 0).lower > max(0.05, 1 / subject.engine.classes):
        yield (
            f"{subject.name} keeps {survivors.mean():.0%} accuracy when the attack may change every pixel at will, "
            f"a sign of masked gradients"
        )


def _rises(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    """For three sizes of a step along the gradient: the rise in loss that it delivers, and the one that it promised."""
    loss = partial(log_odds_of_error, labels=labels)
    gradient, (logits,) = loss_gradient(model, images, loss)
    rises = []
    for levels in (1, 4, 16):
        change = (images + levels * INPUT_STEP * gradient.sign()).clamp(0, 1) - images
        with torch.no_grad():
            rises.append(torch.stack([(loss(model(images + change)) - loss(logits)).sum(), (gradient * change).sum()]))
    return torch.stack(rises)


def _survive_without_limit(subject: Subject, images: Tensor, labels: Tensor) -> NDArray[np.bool_]:
    """With no random start, since that alone would leave nothing of the image."""
    images, right = images.clone(), torch.ones_like(labels, dtype=torch.bool)
    for _ in range(10):
        if right.any():
            images[right] = fgsm(subject.differentiable(), images[right], labels[right], Threat(0.2))
            right[right.clone()] = (
                torch.from_numpy(subject.answers(images[right].cpu())).to(labels.device) == labels[right]
            )
    return right.cpu().numpy()


def unsettled_images(tally: Tally) -> NDArray[np.bool_]:
    """Those that count as robust although the attack on them did not run its course."""
    unsettled = np.zeros(len(tally["adversarial"]), bool)
    for sign, shown in tally.under(SIGN).items():
        if sign in ("dead gradients", "loss still falling", "twin only", "rounding helps"):
            unsettled |= shown > 0
    return unsettled


def about_the_attack(model: str, tally: Tally) -> Iterator[str]:
    """Signs that an attack failed, which is not the same as the model being robust."""
    for sign, shown in tally.under(SIGN).items():
        if shows(sign, shown):
            yield _SIGNS[sign].format(model, shown.mean())


def shows(sign: str, shown: NDArray[np.float64]) -> bool:
    """A dead gradient is a fact. The other signs can also come about by chance."""
    return shown.mean() > _SLACK and (sign == "dead gradients" or paired_drop(shown, 0).lower > _SLACK)
