"""Short hashes that let an audit recognise the images that a model has already seen."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from ..runtime.images import Pixels

# Between a million training images and 10,000 test images, a chance match takes 28,000 audits.
_BYTES = 6


class Fingerprints:
    """A set of images, identified by the pixels that the model was given."""

    def __init__(self, packed: bytes = b"") -> None:
        self._hashes = {packed[start : start + _BYTES] for start in range(0, len(packed), _BYTES)}

    def add(self, pixels: Pixels) -> None:
        self._hashes.update(map(_fingerprint, pixels))

    def contains(self, pixels: Pixels) -> NDArray[np.bool_]:
        return np.array([_fingerprint(image) in self._hashes for image in pixels], bool)

    def packed(self) -> bytes:
        return b"".join(sorted(self._hashes))

    def __len__(self) -> int:
        return len(self._hashes)


def _fingerprint(image: Pixels) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()[:_BYTES]
