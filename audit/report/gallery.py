"""The images that a candidate gets wrong and its reference gets right."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...runtime.terms import CheckName, wording
from ..checks import Results
from ..journal import Journal

_SHOWN = 12
_LARGEST_SIDE = 160


@dataclass(frozen=True)
class Lost:
    index: int
    picture: str
    """A data URI."""
    label: str
    answer: str


@dataclass(frozen=True)
class Gallery:
    count: int
    shown: list[Lost]


def lost_images(results: Sequence[Results], journal: Journal, classes: Sequence[str]) -> list[dict[CheckName, Gallery]]:
    """Picture what each candidate lost, in each check that has one answer for an image."""
    (reference, *candidates), indices = results, journal.indices()

    def gallery(check: CheckName, column: int) -> Gallery:
        ours, labels = results[column][check], reference.labels
        lost = (reference[check].scores - ours.scores > 0.5) & (ours.answers != labels)
        chunks = (each[:, column] for each in journal.examples(check)) if wording(check).attacks else journal.images()
        shown = (
            Lost(int(indices[row]), _data_uri(image), classes[int(labels[row])], classes[int(ours.answers[row])])
            for row, image in enumerate(chain.from_iterable(chunks))
            if lost[row]
        )
        return Gallery(int(lost.sum()), list(islice(shown, min(_SHOWN, int(lost.sum())))))

    checks = [check for check, rows in reference.checks.items() if rows.answers is not None and rows.answers.ndim == 1]
    return [{check: gallery(check, column) for check in checks} for column, _ in enumerate(candidates, 1)]


def _data_uri(image: NDArray[Any]) -> str:
    pixels = image if image.dtype == np.uint8 else np.rint(255 * image).astype(np.uint8)
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
