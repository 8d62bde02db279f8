"""Attacks and noise, for any torch classifier on [0, 1] images."""

from .attacks import fgsm, loss_gradient, margin, pgd, project
from .noise import gaussian_noise

__all__ = ["fgsm", "gaussian_noise", "loss_gradient", "margin", "pgd", "project"]
