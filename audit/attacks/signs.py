"""Signs that an attack failed, which is not the same as the model being robust."""

from collections.abc import Iterator, Mapping
from enum import Enum

from ...runtime.verdict import paired_drop
from ..models.model import Scores

_SLACK = 0.01
"""The share of images on which an attack may falter before it is distrusted."""


class Sign(str, Enum):
    DEAD_GRADIENTS = "dead gradients"
    ONE_STEP_WINS = "one step wins"
    STILL_GAINING = "still gaining"
    TWIN_ONLY = "twin only"
    SQUARE_WINS = "square wins"
    TRANSFER_WINS = "transfer wins"
    WORKAROUND_WINS = "workaround wins"
    ROUNDING_HELPS = "rounding helps"


Signs = Mapping[Sign, Scores]
"""How much of each sign each image shows."""

UNSETTLING = (Sign.DEAD_GRADIENTS, Sign.STILL_GAINING, Sign.TWIN_ONLY, Sign.ROUNDING_HELPS)
"""An image with one of these counts as robust although the attack on it did not run its course."""

_MASKED = ", by {:.1%}, a sign of masked gradients"
_WORDS = {
    Sign.DEAD_GRADIENTS: "{} has zero or non-finite gradients on {:.0%} of the images",
    Sign.ONE_STEP_WINS: "one attack step beats many on {}" + _MASKED,
    Sign.STILL_GAINING: "the attack on {} was still gaining when it ended, on {:.1%} of the images",
    Sign.TWIN_ONLY: "examples that fool the twin of {} do not fool its engine, on {:.1%} of the images",
    Sign.SQUARE_WINS: "a search without gradients beats those with them on {}" + _MASKED,
    Sign.TRANSFER_WINS: "examples made for another model beat those made for {}" + _MASKED,
    Sign.WORKAROUND_WINS: "slower attacks beat the usual ones on {}" + _MASKED,
    Sign.ROUNDING_HELPS: "{} withstands the attack on {:.1%} of the images where its own float form is fooled, and "
    "rounding cannot add robustness",
}


def signs_shown(model: str, signs: Signs) -> Iterator[str]:
    """Word each sign that shows beyond chance. A dead gradient is a fact, and needs no allowance for that."""
    for sign, words in _WORDS.items():
        share = signs[sign].mean() if sign in signs else 0
        if share > _SLACK and (sign is Sign.DEAD_GRADIENTS or paired_drop(signs[sign], 0).lower > _SLACK):
            yield words.format(model, share)
