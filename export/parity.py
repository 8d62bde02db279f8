"""The check that an FP32 graph computes what PyTorch does."""

from collections.abc import Sequence

import numpy as np
import torch

from ..runtime.engines import Engine
from ..runtime.errors import EdgeproofError
from ..runtime.images import Batch
from ..runtime.manifest import EulerPath
from ..train.models import Model

TOLERANCE = 1e-4


class ExportError(EdgeproofError):
    """A graph that does not compute the model that it was made from."""


@torch.no_grad()
def check_parity(
    name: str,
    engine: Engine,
    model: Model,
    images: Batch,
    paths: Sequence[EulerPath | None],
    *,
    takes_path: bool,
) -> float:
    """The largest difference in any logit on any of the paths. Raises if it is over the tolerance."""
    errors = []
    for path in paths:
        inputs = torch.from_numpy(images)
        expected = model(inputs) if path is None else model(inputs, path.tolist())
        if not expected.isfinite().all():
            raise ExportError("the checkpoint's model gives NaN or infinite logits")
        errors.append(np.abs(engine.run(images, path if takes_path else None) - expected.numpy()).max())
    error = float(np.max(errors))
    if not error <= TOLERANCE:
        raise ExportError(f"the {name} graph differs from PyTorch by {error:.2g}, and the limit is {TOLERANCE:g}")
    return error
