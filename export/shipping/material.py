"""The training split's three uses in a search: to calibrate, to choose, and to fine-tune. No image has two."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from ...audit.budget import halving_eps
from ...audit.corruption import corrupted_copies
from ...audit.measure import chunk_size, twin_batch
from ...audit.sampling import Chunk, Sampler
from ...audit.subject import Subject
from ...datasets import Dataset, Fingerprints
from ...perturb import Threat, pgd
from ...runtime.errors import InputError
from ...runtime.images import Batch, to_batch
from ..calibrate import CALIBRATION_IMAGES, MIN_IMAGES, calibration_images
from ..sources import Source

_SCREENED_CHUNKS = 4
_FEWEST_SCREENED = 200
_STRESSED_PIXELS = 2**21


class Material:
    """Every image that it hands out joins the source's fingerprints, which keeps it out of any audit."""

    def __init__(self, source: Source, dataset: Dataset, threat: Threat, audited: int) -> None:
        shape, train = source.shape, dataset.relabelled(dataset.train, source.classes)
        if len(train) < 2 * MIN_IMAGES:
            raise InputError(
                f"a search takes at least {2 * MIN_IMAGES} training images, and {dataset.name} has {len(train)}"
            )
        shuffled, count = train[train.order(0)], min(CALIBRATION_IMAGES, max(MIN_IMAGES, len(train) // 4))
        self._pixels, self._labels = (
            calibration_images(dataset, shape, count),
            torch.from_numpy(shuffled.labels[:count]),
        )
        self.clean, self.threat, self._shape = to_batch(self._pixels), threat, shape

        wanted = max(_FEWEST_SCREENED, min(audited // 2, _SCREENED_CHUNKS * chunk_size(shape)))
        end = count + min(wanted, (len(train) - count) * 2 // 3 if source.training else len(train))
        calibrated = Fingerprints()
        calibrated.add(self._pixels)
        sampler = Sampler(shuffled[count:end], shape, calibrated, 0)
        self.held_out: list[Chunk] = []
        while chunk := sampler.take(chunk_size(shape)):
            self.held_out.append(chunk)
        if not self.held_out:
            raise InputError(f"{dataset.name} has too few different training images to choose a variant on")
        self.spare = shuffled[end:]
        for pixels in (self._pixels, *(chunk.pixels for chunk in self.held_out)):
            source.fingerprints.add(pixels)

    def attack_with(self, reference: Subject) -> None:
        """Names the model whose examples calibrate, and chooses eps from it if there is none yet."""
        self._reference = reference
        if not self.threat.eps:
            eps = halving_eps(reference, self.held_out[0], self.threat, twin_batch(self._shape), least=0)
            self.threat = replace(self.threat, eps=eps)

    @cached_property
    def stressed(self) -> Batch:
        """The calibration images, with an adversarial and a corrupted copy of some."""
        count = min(len(self._pixels) // 2, max(MIN_IMAGES, _STRESSED_PIXELS // self._pixels[0].size))
        reference, generator = self._reference, torch.Generator().manual_seed(0)
        images, labels = (x[:count].to(reference.device) for x in (torch.from_numpy(self.clean), self._labels))
        size, model = twin_batch(self._shape), reference.differentiable()
        examples = [
            pgd(model, x, y, self.threat, generator=generator, steps=5).examples.cpu()
            for x, y in zip(images.split(size), labels.split(size), strict=True)
        ]
        return np.concatenate([self.clean, *examples, corrupted_copies(self._pixels[:count], np.random.default_rng(0))])
