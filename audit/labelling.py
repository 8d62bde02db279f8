"""Labels for images that have none: the reference's own answers to them, as they are."""

from dataclasses import replace

import numpy as np

from ..datasets import Dataset, Split
from ..runtime.engines import Engine
from ..runtime.images import to_batch
from ..runtime.paths import Paths
from ..runtime.progress import Progress
from ..runtime.schema import InputShape

_AT_ONCE = 32
_PATHS = 8


def model_labelled(
    dataset: Dataset, reference: Engine, paths: Paths | None, shape: InputShape, most: int, progress: Progress
) -> Dataset:
    """Label a seeded sample of up to `most` images of each split. Data that has labels is returned as it is."""
    if dataset.labelling != "none":
        return dataset
    # No one path gives the labels, or the variant that follows it would seem better than the reference.
    rng, notes = np.random.default_rng([0, _PATHS]), list(dataset.notes)

    def labelled(split: Split) -> Split:
        if len(split) > most:
            notes.append(f"only a seeded sample of {most:,} of the {len(split):,} unlabelled images was drawn on")
            split = split[np.sort(split.order(0)[:most])]
        answers = np.zeros(len(split), np.int64)
        for start in range(0, len(split), _AT_ONCE):
            images = to_batch(split[start : start + _AT_ONCE].pixels(shape))
            drawn = [paths.draw(rng) for _ in range(_PATHS)] if paths else [None]
            answers[start : start + _AT_ONCE] = np.mean([reference.run(images, p) for p in drawn], axis=0).argmax(
                axis=1
            )
            progress("labelling", start + len(images), len(split))
        return Split(split.items, answers)

    train, test = labelled(dataset.train), dataset.test and labelled(dataset.test)
    numbers = tuple(map(str, range(reference.classes)))
    return replace(dataset, classes=numbers, train=train, test=test, numbered=True, labelling="model", notes=(*notes,))
