"""Recognising an image that the sample already has, though it was compressed or scaled differently."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..datasets import Fingerprints
from ..runtime.images import Pixels

_SMALLEST_SIDE = 16
"""Smaller images have too few pixels to tell a copy from a neighbour."""
_TOLERANCE = 0.35
"""Of a thumbnail's contrast. JPEG at quality 20 mostly stays within it, and about 1 in 2,000 MNIST digits does."""


class Copies:
    """The images so far. Two of one class are near copies if their grey thumbnails agree in every cell."""

    def __init__(self) -> None:
        self._exact = Fingerprints()
        self._thumbnails: dict[int, list[NDArray[np.float32]]] = {}
        self._brightness: dict[int, list[float]] = {}

    def is_new(self, image: Pixels, label: int) -> bool:
        """Tell whether a batch of one is new, and remember it either way: a copy of a copy is a copy."""
        if self._exact.contains(image)[0]:
            return False
        self._exact.add(image)
        if (shorter := min(image.shape[1:3])) < _SMALLEST_SIDE:
            return True
        side = max(8, min(32, shorter // 4))
        grey = Image.fromarray(image[0, ..., 0] if image.shape[3] == 1 else image[0]).convert("F")
        thumbnail = np.asarray(grey.resize((side, side), Image.Resampling.BOX))
        earlier, brightness = self._thumbnails.setdefault(label, []), self._brightness.setdefault(label, [])
        tolerance, mean = _TOLERANCE * thumbnail.std(), float(thumbnail.mean())
        alike = [earlier[index] for index in np.flatnonzero(np.abs(np.array(brightness) - mean) < tolerance / 2)]
        earlier.append(thumbnail)
        brightness.append(mean)
        return not alike or bool(np.abs(np.stack(alike) - thumbnail).max(axis=(1, 2)).min() >= tolerance)
