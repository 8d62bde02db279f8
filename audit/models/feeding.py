"""Is a third-party model being fed, and read, as its makers meant? A verdict on a misfed model would be empty."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from ...runtime.engines import Engine
from ...runtime.errors import InputError
from ...runtime.images import Batch, Pixels, to_batch
from ...runtime.verdict import paired_drop
from ...runtime.words import first_few

_ALPHA = 0.002
"""There is no way round these checks, so they must almost never stop a model that is fed rightly."""

_Labels = NDArray[np.int64]


def near_chance(accuracy: float, classes: int) -> bool:
    return accuracy < 1 / classes + 0.1 * (1 - 1 / classes)


def check_feeding(
    name: str,
    engine: Engine,
    pixels: Pixels,
    labels: _Labels,
    classes: Sequence[str],
    undo: Callable[[Batch], Batch] | None = None,
) -> None:
    """Refuse a model that is near chance on these images, or clearly better when it is fed or read in another way.

    `undo` cancels the mean and the deviation that the user gave it.
    """

    def answers_to(images: Pixels, change: Callable[[Batch], Batch] = np.asarray) -> _Labels:
        batches = (to_batch(images[start : start + 32]) for start in range(0, len(images), 32))
        logits = np.concatenate([engine.run(change(batch)) for batch in batches])
        if (broken := (~np.isfinite(logits)).any(axis=1)).mean() > 0.5:
            raise InputError(f"{name} gives NaN or infinite scores for {broken.sum()} of {len(images)} images")
        return logits.argmax(axis=1)

    answers = answers_to(pixels)
    right = answers == labels
    so_far = f"{name} is right on {right.mean():.0%} of {len(labels)} images"
    reordered = _right_if_reordered(answers, labels)
    for shift, change in ((1, "lower"), (-1, "higher")):
        if (shifted := answers + shift == labels).mean() > reordered.mean() and _clearly_better(shifted, right):
            raise InputError(
                f"{so_far}, and on {shifted.mean():.0%} with each label's number one {change}: correct them"
            )
    if _clearly_better(reordered, right):
        meant = _best_order(answers, labels)
        moves = [f"output {output} is {classes[label]}" for output, label in meant.items() if output != label]
        raise InputError(
            f"{so_far}, and on {reordered.mean():.0%} with its classes in another order ({first_few(moves, 10)}): "
            f"list them in the model's order with --classes, or correct the labels"
        )
    if pixels.shape[3] == 3 and _clearly_better(flipped := answers_to(pixels[..., ::-1]) == labels, right):
        raise InputError(
            f"{so_far}, and on {flipped.mean():.0%} with red and blue swapped: either --bgr must be given or left out, "
            f"or the images were saved as BGR"
        )
    if undo and _clearly_better(plain := answers_to(pixels, undo) == labels, right):
        raise InputError(
            f"{so_far}, and on {plain.mean():.0%} without --mean and --std: if they are only for the other file, "
            f"export this one without them, and give the bundle's fp32.onnx in its place"
        )
    if len(labels) >= 10 and near_chance(right.mean(), len(classes)):
        raise InputError(
            f"{so_far}, which is near chance: the likely cause is its preprocessing (--mean, --std, --layout), or else "
            f"the order of its classes (--classes)"
        )


def _clearly_better(other: NDArray[np.bool_], given: NDArray[np.bool_]) -> bool:
    return paired_drop(other, given, alpha=_ALPHA).lower > 0


def _right_if_reordered(answers: _Labels, labels: _Labels) -> NDArray[np.bool_]:
    """Each half of the images is read in the order that fits the other half, since some order fits any by chance."""
    right, halves = np.zeros(len(labels), bool), np.arange(len(labels)) % 2 == 0
    for half in (halves, ~halves):
        meant = _best_order(answers[~half], labels[~half])
        right[half] = np.array([meant.get(answer, answer) for answer in answers[half].tolist()]) == labels[half]
    return right


def _best_order(answers: _Labels, labels: _Labels) -> dict[int, int]:
    """The label that each output stands for. A class that is merely hard does not take another's output from it."""
    used, positions = np.unique(np.concatenate([answers, labels]), return_inverse=True)
    counts = np.zeros((len(used), len(used)))
    np.add.at(counts, (positions[: len(answers)], positions[len(answers) :]), 1)
    own = counts.diagonal()
    # The output of a class that the data lacks may well win most images of a similar one.
    needed = np.where(counts.sum(axis=0)[:, None] > 0, own, 10 * own)
    allowed = (counts > needed) | (counts.sum(axis=0) == 0) | np.eye(len(used), dtype=bool)
    outputs, meant = linear_sum_assignment(
        np.where(allowed, counts + 0.5 * np.eye(len(used)), -len(labels)), maximize=True
    )
    return dict(zip(used[outputs].tolist(), used[meant].tolist(), strict=True))
