"""Reasons to withhold a PASS that the numbers alone would give."""

from collections.abc import Iterator

from torch import Tensor

from ..runtime.probes import TOLERANCE
from ..runtime.verdict import Terms, paired_drop
from .measure import Tally
from .subject import Subject

INPUT_STEP = 1 / 255

# The share of images on which an attack may falter before it is distrusted.
_SLACK = 0.01


def about_the_question(reference: Tally, terms: Terms, classes: int) -> Iterator[str]:
    """Ways in which "no worse than the reference" would be true and mean nothing."""
    clean, chance = reference["clean"].mean(), 1 / classes
    if clean < chance + 0.1 * (1 - chance):
        yield f"the reference is near chance on this data ({clean:.1%}): check that the data fits the model"
    kind, check = ("clean", "clean") if terms.eps is None else ("robust", "adversarial")
    if (accuracy := reference[check].mean()) < 5 * terms.max_drop:
        yield (
            f"the reference's {kind} accuracy ({accuracy:.1%}) is under five times the allowed drop, "
            f"so there is too little to lose"
        )
    if terms.eps is not None and terms.eps < INPUT_STEP * 0.99:  # 0.0039 is how people type 1/255.
        yield "eps is below 1/255, the step between two pixel values"


def about_the_twin(subject: Subject, images: Tensor) -> Iterator[str]:
    if (error := subject.twin_error(images)) > TOLERANCE[subject.precision]:
        yield f"the twin of {subject.name} does not match its engine: their logits differ by {error:.1%}"


def about_the_attack(model: str, tally: Tally) -> Iterator[str]:
    """Signs that an attack failed, which is not the same as the model being robust."""

    def beats_pgd(name: str) -> bool:
        return paired_drop(tally["pgd"], tally[name]).lower > _SLACK

    if (share := tally["no gradient"].mean()) > _SLACK:
        yield f"{model} has zero or non-finite gradients on {share:.0%} of the images"
    if beats_pgd("fgsm"):
        yield f"one attack step beats many on {model}, a sign of masked gradients"
    if beats_pgd("pgd on the twin"):
        yield f"examples that fool the twin of {model} do not fool its engine"
    if any(map(beats_pgd, tally.starting_with("transfer/"))):
        yield f"examples made for another model beat those made for {model}, a sign of masked gradients"
