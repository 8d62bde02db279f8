"""The loop of a random search for adversarial examples. It is here so that a device can run it beside its engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .images import Batch
from .paths import EulerPath
from .verdict import leads_of

__all__ = ["PatchSearch", "try_patches"]

_CALL = 32


@dataclass(frozen=True)
class PatchSearch:
    """Patches to try on some examples, in order. Each sets a square to the image's own pixels plus a shift."""

    images: Batch
    start: Batch
    labels: NDArray[Any]
    squares: NDArray[np.int16]
    """The top, the left and the side of each patch, laid out (query, image or 1 for all, 3)."""
    shifts: NDArray[np.float32]
    """Laid out (query, image or 1 for all, channel)."""
    on_grid: bool = False
    """Whether pixels are rounded to 8 bits."""
    length: float | None = None
    """If set, an example's change is scaled down to this L2 length."""
    most_at_once: int = 1
    """Few images each get up to so many patches at once, to fill a call. Most patches are turned down anyway."""
    path: EulerPath | None = None
    threshold: float = 0
    """For rows of labels, the output above which one is on."""


def try_patches(
    run: Callable[[Batch, EulerPath | None], NDArray[np.float32]],
    search: PatchSearch,
    admit: Callable[[Batch, Batch], Batch] | None = None,
) -> Batch:
    """Keep each patch unless the true class's lead rises, until the image is broken. Return the examples.

    `admit` takes proposals and their images, and moves the proposals to where `search` cannot say that they belong.
    """

    def judge(proposals: Batch, labels: NDArray[Any]) -> NDArray[np.float64]:
        return leads_of(run(proposals, search.path) - np.float32(search.threshold), labels)

    examples, leads, done = search.start.copy(), judge(search.start, search.labels), 0
    while done < len(search.squares) and len(rows := np.flatnonzero(leads >= 0)):
        each = max(1, min(search.most_at_once, _CALL // len(rows), len(search.squares) - done))
        sources, queries = rows.repeat(each), done + np.tile(np.arange(each), len(rows))
        proposals = _patched(examples[sources], search, sources, queries)
        proposals = admit(proposals, search.images[sources]) if admit else proposals
        judged = judge(proposals, search.labels[sources])
        best = each * np.arange(len(rows)) + judged.reshape(-1, each).argmin(axis=1)
        taken = best[judged[best] <= leads[rows]]  # Ties count, to cross the flats of a rounded score.
        examples[sources[taken]], leads[sources[taken]], done = proposals[taken], judged[taken], done + each
    return examples


def _patched(proposals: Batch, search: PatchSearch, sources: NDArray[np.intp], queries: NDArray[np.intp]) -> Batch:
    squares, shifts = (table[queries, sources % table.shape[1]] for table in (search.squares, search.shifts))
    for proposal, source, (top, left, side), shift in zip(proposals, sources, squares.tolist(), shifts, strict=True):
        window = np.s_[:, max(0, top) : top + side, max(0, left) : left + side]
        np.add(search.images[source][window], shift[:, None, None], out=proposal[window])
    np.clip(proposals, 0, 1, out=proposals)
    if search.length is not None:
        changes = proposals - (images := search.images[sources])
        lengths = np.sqrt(np.square(changes).sum(axis=(1, 2, 3), keepdims=True))
        proposals = (images + changes * np.minimum(1, search.length / lengths.clip(1e-12))).clip(0, 1)
    return np.divide(np.rint(255 * proposals), 255, dtype=np.float32) if search.on_grid else proposals
