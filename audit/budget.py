"""The attack budget to use when the user names none."""

from bisect import bisect_left
from functools import cache

import torch
from torch import Tensor

from ..perturb import pgd
from .subject import Subject

_LEVELS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)


def halving_eps(reference: Subject, images: Tensor, labels: Tensor, generator: torch.Generator) -> float:
    """An eps at which the reference keeps about half of its accuracy, where a loss is easiest to see."""
    paths = reference.draw_paths(1)
    half = reference.compare(images, labels, paths)[0].mean() / 2

    @cache
    def accuracy(level: int) -> float:
        examples = pgd(reference.differentiable, images, labels, eps=level / 255, steps=10, generator=generator)
        return float(reference.compare(examples, labels, paths)[0].mean())

    below = bisect_left(_LEVELS, True, key=lambda level: accuracy(level) <= half)
    return min(_LEVELS[max(0, below - 1) : below + 1], key=lambda level: abs(accuracy(level) - half)) / 255
