"""The training split's three uses in a search: to calibrate, to choose, and to fine-tune. No image has two."""

from functools import cached_property, partial

import numpy as np
import torch

from ...audit.budget import halving_eps, is_fragile
from ...audit.measure import chunk_size, twin_batch
from ...audit.options import Options
from ...audit.sampling import Sampler
from ...audit.subject import Subject
from ...datasets import Dataset, Fingerprints
from ...perturb import Threat, pgd
from ...runtime.errors import InputError
from ...runtime.images import Batch, to_batch
from ..calibrate import CALIBRATION_IMAGES, MIN_IMAGES, calibration_images
from ..sources import Source
from .distort import distorted_copies

_SCREENED_CHUNKS = 4
_FEWEST_SCREENED = 200
_STRESSED_PIXELS = 2**21


class Material:
    """Every image that it hands out joins the source's fingerprints, which keeps it out of any audit."""

    def __init__(self, source: Source, dataset: Dataset, audited: int, *, sparing: bool) -> None:
        """`sparing` says that every image it takes is one less for the audit."""
        shape, train = source.shape, dataset.relabelled(dataset.train, source.classes)
        if len(train) < 2 * MIN_IMAGES:
            raise InputError(
                f"a search takes at least {2 * MIN_IMAGES} training images, and {dataset.name} has {len(train)}"
            )
        shuffled = train[train.order(0)]
        count = min(CALIBRATION_IMAGES, max(MIN_IMAGES, len(train) // (8 if sparing else 4)))
        self._pixels, self._labels = (
            calibration_images(dataset, shape, count),
            torch.from_numpy(shuffled.labels[:count]),
        )
        self.clean, self.threat, self._shape = to_batch(self._pixels), Threat(0), shape

        wanted = max(_FEWEST_SCREENED, min(audited // 2, _SCREENED_CHUNKS * chunk_size(shape)))
        most = (len(train) - count) * 2 // 3 if source.training else len(train) // (3 if sparing else 1)
        end = count + min(wanted, most)
        calibrated = Fingerprints()
        calibrated.add(self._pixels)
        self._sampler = partial(Sampler, shuffled[count:end], shape, calibrated, 0)
        self.held_out = list(self._sampler().chunks(chunk_size(shape)))
        if not self.held_out:
            raise InputError(f"{dataset.name} has too few different training images to choose a variant on")
        self.spare = shuffled[end:]
        for pixels in (self._pixels, *(chunk.pixels for chunk in self.held_out)):
            source.fingerprints.add(pixels)

    def settle(self, reference: Subject, options: Options, trained_eps: float | None) -> Options:
        """Finds whether the adversarial check applies to this model, and at which eps. Its examples will calibrate."""
        if options.attack_is_optional and is_fragile(reference, self._sampler(), options.threat):
            options = options.unattacked("fragile")
        elif options.attacked and options.terms.eps is None:
            eps = trained_eps if options.terms.norm == "linf" else None
            eps = eps or halving_eps(reference, self.held_out[0], options.threat, twin_batch(self._shape), least=0)
            options = options.with_terms(eps=eps)
        self._reference, self.threat = reference, options.threat
        return options

    @cached_property
    def stressed(self) -> Batch:
        """The calibration images, with a distorted copy of some, and an adversarial one if there is a threat."""
        count = min(len(self._pixels) // 2, max(MIN_IMAGES, _STRESSED_PIXELS // self._pixels[0].size))
        reference, generator = self._reference, torch.Generator().manual_seed(0)
        images, labels = (x[:count].to(reference.device) for x in (torch.from_numpy(self.clean), self._labels))
        size = twin_batch(self._shape)
        examples = [
            pgd(reference.differentiable(), x, y, self.threat, generator=generator, steps=5).examples.cpu()
            for x, y in zip(images.split(size), labels.split(size), strict=True)
            if self.threat.eps
        ]
        return np.concatenate([self.clean, *examples, distorted_copies(self._pixels[:count], np.random.default_rng(0))])
