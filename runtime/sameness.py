"""Does an engine compute the same function as the one that was audited?

Two engines with the same integer arithmetic still add up floats in different orders. Now and then that tips a value
which lies on the border between two integers, and the logits move a little. Such a tie is an accident of the exact
image, so a faint blend of the image does not have it. Other arithmetic, such as saturation, shows in the blends too.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .engines import Engine, Logits
from .images import Batch
from .paths import Paths
from .probes import probe_images
from .schema import InputShape

__all__ = ["COPIES", "Differences", "responses"]

COPIES = 3
"""An image, and two blends of it."""

_BLEND, _BLENDED_IMAGES = np.float32(2**-7), 500
_ROUND_OFF, _LARGEST_TIE = 1e-4, 0.02
"""Shares of the logits' spread."""
_MOST_TIES = 0.05


def responses(
    engine: Engine, paths: Paths | None, shape: InputShape, pieces: Iterable[Sequence[Batch]]
) -> Iterator[Logits]:
    """Run each piece of an audit's sample, which holds the images and then any examples.

    The logits are laid out (image, version, copy, class). Only the first images are blended, and the rest have zeros.
    """
    done, blends = 0, _BLEND * probe_images(shape)[[0, 3]]
    for versions in pieces:
        rows = range(done, done := done + len(versions[0]))
        own = paths and np.array([paths.draw(np.random.default_rng(row)) for row in rows])
        logits = np.zeros((len(rows), len(versions), COPIES, engine.classes), np.float32)
        for version, images in enumerate(versions):
            first = images[: max(0, _BLENDED_IMAGES - rows.start)]
            for copy, x in enumerate([images, *((1 - _BLEND) * first + blend for blend in blends if len(first))]):
                logits[: len(x), version, copy] = engine.run(x) if own is None else engine.run_each(x, own[: len(x)])
        yield logits


@dataclass(frozen=True)
class Differences:
    """How one engine's `responses` differ from another's."""

    differing: float
    """The share of the images and examples whose logits differ by more than FP32's round-off."""
    lasting: int
    """How many of them differ in both of their blends too."""
    largest: float
    changed: float
    """The share of the images that get another answer, as they are or as their example."""

    @classmethod
    def between(cls, pairs: Iterable[tuple[Logits, Logits]], *, multi_label: bool) -> "Differences":
        errors, changes = [], []
        for theirs, ours in pairs:
            spread = max(float(np.nanmedian(np.ptp(theirs[:, :, 0], axis=-1))), 1e-6)
            errors.append(np.nan_to_num(np.abs(ours - theirs).max(axis=-1) / spread, nan=1, posinf=1))
            theirs, ours = (x[:, :, 0] > 0 if multi_label else x[:, :, 0].argmax(axis=-1) for x in (theirs, ours))
            changes.append((theirs != ours).reshape(len(ours), -1).any(axis=1))
        differs = (error := np.concatenate(errors)) > _ROUND_OFF
        shares = differs[:, :, 0].mean(), np.concatenate(changes).mean()
        return cls(float(shares[0]), int(differs.all(axis=-1).sum()), float(error.max()), float(shares[1]))

    def objection(self, room: float) -> str | None:
        """Say why a PASS does not carry over, if it had that `room` between its bounds and its limit."""
        if self.lasting or self.differing > _MOST_TIES or self.largest > _LARGEST_TIE:
            return (
                f"its logits differ on {self.differing:.1%} of the audit's images, by up to {self.largest:.2%} of "
                f"their spread, which is more than ties in the rounding explain"
            )
        if self.changed > room:
            return f"it answers {self.changed:.1%} of the audit's images otherwise, which could take it past the limit"
        return None
