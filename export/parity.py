"""The check that an FP32 graph computes what PyTorch does."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..runtime.engines import Logits
from ..runtime.errors import EdgeproofError
from ..train.models import Apode, Model

TOLERANCE = 1e-4


class ExportError(EdgeproofError):
    """A graph that does not compute the model that it was made from."""


def on_grid(model: Model, steps: int | None) -> Model:
    """A copy, solved with that many Euler steps."""
    model = copy.deepcopy(model)
    if steps and isinstance(model, Apode):
        model.config = model.config.model_copy(update={"steps": steps})
    return model


def along_masks(model: Model, images: Tensor, masks: Sequence[Sequence[int]]) -> Tensor:
    """What a graph that unrolls these masks gives: for several, the logarithm of their mean probabilities."""
    if len(masks) < 2:
        return model(images, *masks)
    return torch.stack([model(images, mask).log_softmax(1) for mask in masks]).logsumexp(0) - math.log(len(masks))


def parity_error(name: str, found: Logits, expected: Tensor) -> float:
    """The largest difference in any logit. Raises if it is over the tolerance."""
    if not expected.isfinite().all():
        raise ExportError("the checkpoint's model gives NaN or infinite logits")
    error = float(np.abs(found - expected.numpy()).max())
    if not error <= TOLERANCE:
        raise ExportError(f"the {name} graph differs from PyTorch by {error:.2g}, and the limit is {TOLERANCE:g}")
    return error
