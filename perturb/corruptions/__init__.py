"""A re-creation of CIFAR-10-C's 15 corruptions (Hendrycks and Dietterich 2019), for any size, grey or colour."""

from .catalogue import CORRUPTIONS, GROUPS, SEVERITIES, corrupt

__all__ = ["CORRUPTIONS", "GROUPS", "SEVERITIES", "corrupt"]
