"""Reasons to withhold a PASS that the numbers alone would give."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np

from ...runtime.schema import Precision
from ...runtime.terms import ON_LABELS, Terms
from ..attacks.budget import INPUT_STEP, LEAST_TO_LOSE, too_little
from ..checks import Results
from ..checks.check import drop_between
from ..models.feeding import near_chance
from ..models.model import ModelUnderTest

_GAIN_ALPHA = 0.02
_ALL_BUT_CONSTANT = 0.97
_SUSPECT_GAIN = 0.02


def about_the_question(reference: Results, classes: Sequence[str], terms: Terms) -> Iterator[str]:
    """Name the ways in which "no worse than the reference" would be true and mean nothing.

    None depends on the allowed drop, or a stricter limit could pass what a looser one does not.
    """
    if near_chance(clean := reference.means["clean"], len(classes)):
        yield f"the reference is near chance on this data ({clean:.1%}): check that the data fits the model"
    counts = np.bincount(reference.labels)
    if terms.model_labelled and (share := counts.max() / counts.sum()) >= _ALL_BUT_CONSTANT:
        yield (
            f"the reference answers {classes[int(counts.argmax())]} for {share:.0%} of the images, so agreeing with it "
            f"shows nothing: check its preprocessing, or give more varied images"
        )
    if (robust := reference.means.get("adversarial", 1)) < LEAST_TO_LOSE:
        yield too_little(robust)
    smallest = terms.norm == "linf" and (terms.eps or 0) <= 1.01 * INPUT_STEP
    if (kept := reference.means.get(f"adversarial{ON_LABELS}", 1)) < LEAST_TO_LOSE and not smallest:
        yield f"the reference keeps its labels on only {kept:.1%} of the attacked images: give a smaller --eps"


def about_the_gain(
    reference: ModelUnderTest, candidate: ModelUnderTest, results: Mapping[ModelUnderTest, Results]
) -> Iterator[str]:
    """Name the gains that a file which was made from the reference cannot have."""
    ours, theirs, by_width = results[candidate], results[reference], get_args(Precision)
    coarser = not reference.rounds or by_width.index(candidate.precision) > by_width.index(reference.precision)
    if "adversarial" in ours.checks and candidate.made_from_reference and candidate.rounds and coarser:
        gain = drop_between(ours["adversarial"], theirs["adversarial"], _GAIN_ALPHA)
        if gain.lower > 0:
            yield (
                f"{candidate.name} looks {100 * gain.mean:.1f} points more robust than {reference.name}, and rounding "
                f"cannot add robustness: either the attack failed, or that is not its float form"
            )
    if (
        candidate.fed_otherwise
        and (gain := drop_between(ours["clean"], theirs["clean"], _GAIN_ALPHA)).lower > _SUSPECT_GAIN
    ):
        yield (
            f"{candidate.name} is {100 * gain.mean:.1f} points more accurate than {reference.name}, and the two are "
            f"fed in different ways: check the reference's preprocessing"
        )
