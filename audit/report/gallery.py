"""The images that a candidate gets wrong and its reference gets right."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..journal import Journal
from ..result import AuditResult

_SHOWN = 12
_LARGEST_SIDE = 160


@dataclass(frozen=True)
class Lost:
    index: int
    picture: str
    """A data URI."""
    label: str
    answer: str


@dataclass
class Gallery:
    count: int = 0
    shown: list[Lost] = field(default_factory=list)


def lost_images(result: AuditResult, journal: Journal, classes: Sequence[str]) -> list[dict[str, Gallery]]:
    """For each candidate, by check."""
    checks = ["clean"] if result.eps is None else ["clean", "adversarial"]
    galleries = [{check: Gallery() for check in checks} for _ in result.candidates]
    for check in checks:
        pictures = journal.shared("images") if check == "clean" else journal.by_subject("examples")
        columns = (journal.shared("indices"), journal.shared("labels"), pictures)
        judged = (journal.by_subject(check), journal.by_subject(f"{check} answer"))
        for indices, labels, images, scores, answers in zip(*columns, *judged, strict=True):
            for column, own in enumerate(galleries, start=1):
                lost = (scores[:, 0] - scores[:, column] > 0.5) & (answers[:, column] != labels)
                own[check].count += int(lost.sum())
                for row in map(int, np.flatnonzero(lost)[: _SHOWN - len(own[check].shown)]):
                    picture = _data_uri(images[row] if check == "clean" else images[row, column])
                    label, answer = classes[int(labels[row])], classes[int(answers[row, column])]
                    own[check].shown.append(Lost(int(indices[row]), picture, label, answer))
    return galleries


def _data_uri(image: NDArray[Any]) -> str:
    pixels = image if image.dtype == np.uint8 else np.rint(255 * image).astype(np.uint8)
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
