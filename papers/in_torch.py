"""A model that cannot be exported, under audit: PyTorch is both its engine and its twin."""

import platform

import numpy as np
import torch
from torch import Tensor

from edgeproof.audit.models.model import ModelUnderTest
from edgeproof.graph import Saturation
from edgeproof.runtime.engines import Engine, EngineIdentity, Logits
from edgeproof.runtime.images import Batch
from edgeproof.runtime.manifest import REFERENCE
from edgeproof.runtime.paths import EulerPath, Paths
from edgeproof.train import Checkpoint
from edgeproof.train.models import ApodeConfig

# The audit controls a model's randomness through its path. Here the path's bits seed whatever the model draws.
_SEED_BITS = Paths(steps=31, probabilities=(0.5, 0.5), seed=0, masks=((0,) * 31,))


class InTorch(Engine):
    min_batch, max_batch = 1, 128
    rounds = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.classes = len(checkpoint.info.classes)
        self._model = checkpoint.model.to(self.device).requires_grad_(False)

    @property
    def runs_on(self) -> EngineIdentity:
        return EngineIdentity(backend="pytorch", version=torch.__version__, processor=platform.machine())

    def __call__(self, images: Tensor, path: EulerPath | None = None, *, relaxed: bool = False) -> Tensor:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(0 if path is None else int(path @ 2 ** np.arange(len(path))))
            return self._model(images)

    def check_gradients(self, images: Tensor, path: EulerPath | None = None) -> Saturation:
        """It has no operator that could be unsupported, and no output that saturates."""
        return None, None

    @torch.no_grad()
    def output(self, images: Tensor, path: EulerPath | None = None) -> Logits:
        return self(images.to(self.device), path).cpu().numpy()

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        return self.output(torch.from_numpy(images), path)


def model_in_torch(checkpoint: Checkpoint) -> ModelUnderTest:
    config, both = checkpoint.info.model, InTorch(checkpoint)
    random = isinstance(config, ApodeConfig) and (config.draws_paths or config.noise > 0)
    return ModelUnderTest(REFERENCE, "fp32", both, both, _SEED_BITS if random else None)
