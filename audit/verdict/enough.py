"""How many images a PASS takes."""

import math
from collections.abc import Collection

import numpy as np

from ...runtime.verdict import ALPHA, Drop, paired_drop

_LEAST_DROP = 1e-5
_NEAR = 0.9


def fewest_for_a_pass(max_drop: float, alpha: float = ALPHA) -> int:
    """Count the images that a PASS takes, if the variant answers every one of them as its reference does."""
    max_drop = max(max_drop, _LEAST_DROP)
    count = math.ceil(math.log(alpha) / math.log1p(-max_drop))
    while paired_drop(np.zeros(count), 0, alpha=alpha).upper > max_drop:  # The simulated bound errs on the wide side.
        count += 1 + count // 1000
    return count


def likely_enough(images: int, drops: Collection[Drop], max_drop: float) -> int | None:
    """Estimate the sample whose bounds on these drops would be within the limit, unless one is too near or beyond."""
    if any(drop.mean > _NEAR * max_drop for drop in drops):
        return None
    growth = max((drop.upper - drop.mean) / (max_drop - drop.mean) for drop in drops) ** 2
    return 100 * math.ceil(growth * images / 100)


def too_few_for_a_pass(images: int, max_drop: float, alpha: float = ALPHA) -> str | None:
    if images >= (fewest := fewest_for_a_pass(max_drop, alpha)):
        return None
    return (
        f"a PASS within {100 * max_drop:g} points takes at least {fewest:,} images that the model has not seen, and "
        f"more if any answer changes, and the audit gets about {images:,}"
    )
