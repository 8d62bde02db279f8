"""Attacks, noise and corruptions, for any torch classifier on [0, 1] images."""

from .arc import arc
from .attacks import apgd, fgsm, paper_pgd, pgd
from .losses import margin
from .noise import gaussian_noise
from .search import Found
from .threat import Threat

__all__ = ["Found", "Threat", "apgd", "arc", "fgsm", "gaussian_noise", "margin", "paper_pgd", "pgd"]
