"""Labelled images from files, as uint8 arrays. Does not import torch."""

from .dataset import Dataset, Split
from .fingerprints import Fingerprints
from .sources import NAMES, SAMPLE, load_dataset

__all__ = ["NAMES", "SAMPLE", "Dataset", "Fingerprints", "Split", "load_dataset"]
