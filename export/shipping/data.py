"""The uses of the data in `ship`: to calibrate, to choose, to fine-tune and to audit. No image has two."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ...audit import (
    ClassList,
    ModelUnderTest,
    Options,
    Sampler,
    chunk_size,
    fewest_for_a_pass,
    model_labelled,
    summarise_data,
    too_few_for_a_pass,
    trial_size,
)
from ...compress import distorted_copies
from ...datasets import Dataset, Fingerprints
from ...graph import exact_arithmetic, twin_batch
from ...perturb import Threat, pgd
from ...runtime.engines import CpuEngine
from ...runtime.errors import InputError
from ...runtime.images import Batch, Pixels, to_batch
from ...runtime.progress import Progress, Remark
from ...runtime.terms import DataSummary
from ..calibrate import MIN_IMAGES, calibration_count, calibration_images
from ..sources import Source
from ..variants import ALWAYS

_FEWEST_SCREENED, _MOST_SCREENED = 200, 1000
_STRESSED_PIXELS = 2**21
_MOST_LABELLED = 4000
"""Of unlabelled images, beyond those for the audit."""
_FEWEST_TRAINED_ON = 1000
_RECOGNISED = 32
_FOR_COPIES = 1.1


def divide(
    source: Source, dataset: Dataset, asked: Options, progress: Progress, remark: Remark
) -> tuple[Dataset, "SearchData"]:
    """Divide the data between its uses, and refuse whatever it rules out, before the long work starts."""
    dataset, samples, limit = replace(dataset, model_ids=source.class_ids), asked.samples or 0, asked.terms.max_drop
    sparing = dataset.test is None and not _was_trained_on(source, dataset)
    if dataset.labelling == "none":
        file = source.file(ALWAYS[0], source.graph(ALWAYS[0]))
        most = samples + _MOST_LABELLED
        dataset = model_labelled(dataset, file.open(CpuEngine), file.paths, source.shape, most, progress)
    labels = dataset.audit_split(source.classes).labels
    if dataset.labelling == "given":
        source.check_feeding(dataset)
    dataset = source.split(dataset)
    held_out, fewest = len(dataset.audit_split(source.classes)), fewest_for_a_pass(limit)
    if len(dataset.train) < 2 * MIN_IMAGES or not held_out:
        raise InputError(
            f"{dataset.name} has too few images, {len(dataset.train)} to search on and {held_out} to audit: a search "
            f"takes at least {2 * MIN_IMAGES} training images, and a PASS at least {fewest:,} others"
        )
    if gap := ClassList(
        source.classes, labels, min(samples, len(labels)), asked.terms.allow_missing_classes
    ).gap_in_data:
        raise InputError(f"no variant could pass, since {gap}")

    needed, useful = _FOR_COPIES * min(samples, fewest), max(_FOR_COPIES * samples, len(labels) / 2)
    spared = (round(needed) - held_out, round(useful) - held_out) if sparing else None
    images = SearchData(source, dataset, min(samples, held_out), spared=spared)
    if few := too_few_for_a_pass(min(samples, images.audited), limit):
        more = (
            f"give at least {fewest + 2 * MIN_IMAGES:,} in all"
            if sparing
            else "add to its test split"
            if dataset.split_seed is None
            else "give more images"
        )
        remark(f"Warning: {few}: {'raise --samples' if samples < fewest else more}.")
    return dataset, images


def _was_trained_on(source: Source, dataset: Dataset) -> bool:
    some = dataset.train[dataset.train.order(1)[:_RECOGNISED]]
    return bool(source.fingerprints and source.fingerprints.contains(some.pixels(source.shape)).any())


class SearchData:
    """The search's images. Each that it hands out joins the source's fingerprints, and so stays out of any audit."""

    def __init__(self, source: Source, dataset: Dataset, audited: int, *, spared: tuple[int, int] | None) -> None:
        """Set images aside to calibrate and to screen on. `spared` is set where the audit gets all the others.

        It has how many to leave if that is at all possible, and how many to leave before any are fine-tuned on.
        """
        sparing, (reserved, kept_from_training) = spared is not None, spared or (0, 0)
        shape, train = source.shape, dataset.relabelled(dataset.train, source.classes)
        shuffled, most = train[train.order(0)], max(2 * MIN_IMAGES, len(train) - reserved)
        count = min(calibration_count(shape), max(MIN_IMAGES, min(most // 3, len(train) // (8 if sparing else 4))))
        self._pixels, self._labels = calibration_images(dataset, shape, count), shuffled.labels[:count]
        self.clean, self._source, self._dataset = to_batch(self._pixels), source, dataset

        wanted = max(_FEWEST_SCREENED, min(audited // 2, _MOST_SCREENED))
        end = count + min(wanted, most - count, len(train) // 3 if sparing else (len(train) - count) * 2 // 3)
        (calibrated := Fingerprints()).add(self._pixels)
        self.screened = Sampler(shuffled[count:end], shape, calibrated, 0)
        if not (chunks := list(self.screened.again().chunks(chunk_size(shape)))):
            raise InputError(f"{dataset.name} has too few different training images to choose a variant on")
        for pixels in (self._pixels, *(chunk.pixels for chunk in chunks)):
            source.fingerprints.add(pixels)
        self._spare, surplus = shuffled[end:], len(shuffled[end:]) - max(0, kept_from_training)
        self.to_train_on = 0 if sparing and surplus < _FEWEST_TRAINED_ON else surplus
        self.audited = audited + sparing * (len(self._spare) - self.to_train_on)

    def test_summary(self, reference: ModelUnderTest) -> DataSummary | None:
        """Describe the images that the audit will get, for the bundle's terms."""
        source, test = self._source, self._dataset.audit_split(self._source.classes)
        sample = Sampler(test, source.shape, source.fingerprints, 1).take(trial_size(source.shape))
        return summarise_data(self._dataset, test, reference, sample) if sample else None

    def take_to_train(self, rows: NDArray[np.int64]) -> tuple[Pixels, NDArray[np.int64]]:
        self._source.fingerprints.add(pixels := self._spare[rows].pixels(self._source.shape))
        return pixels, self._spare.labels[rows]

    @exact_arithmetic()
    def stressed(self, reference: ModelUnderTest, threat: Threat) -> Batch:
        """Add to the calibration images a distorted copy of some, and an adversarial one if there is a threat."""
        count = min(len(self._pixels) // 2, max(MIN_IMAGES, _STRESSED_PIXELS // self._pixels[0].size))
        images, labels = (torch.from_numpy(x[:count]).to(reference.device) for x in (self.clean, self._labels))
        size, generator = twin_batch(self._source.shape), torch.Generator().manual_seed(0)
        examples = [
            pgd(reference.differentiable(), x, y, threat, generator=generator, steps=5).examples.cpu()
            for x, y in zip(images.split(size), labels.split(size), strict=True)
            if threat.eps
        ]
        return np.concatenate([self.clean, *examples, distorted_copies(self._pixels[:count], np.random.default_rng(0))])
