"""Attacks, noise and corruptions, for any torch classifier on [0, 1] images."""

from .arc import ROUNDS as ARC_ROUNDS
from .arc import arc
from .attacks import IterativeAttack, apgd, climb, fgsm, paper_pgd, pgd
from .autoattack import EOT_DRAWS, gradient_parts, square
from .losses import RIVALS, Loss, Scorer, divergence, log_odds_of_error, loss_gradient, margin, rivals
from .noise import gaussian_noise
from .patches import DrawnPatches, rounding_patches, square_patches
from .rounding import SCHEDULES, judged_descent
from .search import Found
from .threat import Threat

__all__ = [
    "ARC_ROUNDS", "EOT_DRAWS", "RIVALS", "SCHEDULES", "DrawnPatches", "Found", "IterativeAttack", "Loss", "Scorer",
    "Threat", "apgd", "arc", "climb", "divergence", "fgsm", "gaussian_noise", "gradient_parts", "judged_descent",
    "log_odds_of_error", "loss_gradient", "margin", "paper_pgd", "pgd", "rivals", "rounding_patches", "square",
    "square_patches",
]  # fmt: skip
