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

_BLEND, _ALONE = np.float32(2**-7), 16
_ROUND_OFF, _LARGEST_TIE = 1e-4, 0.02
"""Shares of the logits' spread."""
_MOST_TIES = 0.05
_FEWEST_WITH_TIES = 150
"""On fewer images, saturation that is rare might show only as what looks like a tie."""


def responses(
    engine: Engine, paths: Paths | None, shape: InputShape, pieces: Iterable[Sequence[Batch]]
) -> Iterator[Logits]:
    """Run each piece of an audit's sample, which holds the images and then any examples.

    The logits are laid out (image, version, copy, class). The first images run one at a time, as a lone request does.
    """
    done, blends = 0, _BLEND * probe_images(shape)[[0, 3]]

    def run(images: Batch, rows: range) -> Logits:
        if paths:
            return engine.run_each(images, np.array([paths.draw(np.random.default_rng(row)) for row in rows]))
        alone = max(0, _ALONE - rows.start)
        return np.concatenate([engine.run_each(images[:alone]), engine.run(images[alone:])])

    for versions in pieces:
        rows = range(done, done := done + len(versions[0]))
        copies = ([images, *((1 - _BLEND) * images + blend for blend in blends)] for images in versions)
        yield np.array([[run(copy, rows) for copy in own] for own in copies], np.float32).transpose(2, 0, 1, 3)


@dataclass(frozen=True)
class Differences:
    """How one engine's `responses` differ from another's."""

    images: int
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
        return cls(len(error), float(shares[0]), int(differs.all(axis=-1).sum()), float(error.max()), float(shares[1]))

    def objection(self, room: float) -> str | None:
        """Say why a PASS does not carry over, if it had that `room` between its bounds and its limit."""
        if self.lasting or self.differing > _MOST_TIES or self.largest > _LARGEST_TIE:
            return (
                f"its logits differ on {self.differing:.1%} of the audit's images, by up to {self.largest:.2%} of "
                f"their spread, which is more than ties in the rounding explain"
            )
        if self.largest > _ROUND_OFF and self.images < _FEWEST_WITH_TIES:
            return f"some of its logits differ, and {self.images} images are too few to show that those are only ties"
        if self.changed > room:
            return f"it answers {self.changed:.1%} of the audit's images otherwise, which could take it past the limit"
        return None
