"""Labelled images from files, as uint8 arrays. Does not import torch."""

from .dataset import Dataset, Split
from .fingerprints import Fingerprints
from .sources import SAMPLE, load_dataset

__all__ = ["SAMPLE", "Dataset", "Fingerprints", "Split", "load_dataset"]
