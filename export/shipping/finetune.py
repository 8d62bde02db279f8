"""Teaching a model to answer as it did before, with fewer Euler steps and with INT8's rounding in the loop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...datasets import Split
from ...perturb import Threat
from ...perturb.attacks import climb
from ...perturb.losses import log_odds_of_error
from ...runtime.images import to_batch
from ...runtime.progress import Progress
from ...train.models import Model
from ...train.models.apode import TimeLayer
from ...train.objective import divergence
from ..int8 import QUANTIZERS, Quantizer
from ..parity import along_masks, on_grid
from ..sources import CheckpointSource
from ..variants import Plan
from .distort import distorted_copies

_UPDATES = 300
_EPOCHS = 10
_BATCH = 64
_ATTACK = [0.8] * 3


def fine_tune(
    source: CheckpointSource, plan: Plan, data: Split, threat: Threat, progress: Progress
) -> CheckpointSource:
    """The original is the teacher, on examples made against the student and on clean and distorted images.

    BatchNorm keeps its statistics and dropout is off, as in the graph.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    teacher, student = (on_grid(source.model, steps).to(device) for steps in (None, plan.steps))
    answer = partial(along_masks, student, masks=source.masks(plan))
    updates, rng = min(_UPDATES, 1 + _EPOCHS * len(data) // _BATCH), np.random.default_rng(0)
    generator, quantizer = torch.Generator().manual_seed(0), QUANTIZERS[plan.target or "cpu"]
    with torch.random.fork_rng(), _rounding(student, quantizer) if plan.precision == "int8" else nullcontext():
        torch.manual_seed(0)
        # A coarser grid is another function, where rounding is only a little noise.
        optimizer = torch.optim.Adam(student.parameters(), 1e-3 if plan.steps else 1e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
        for update in range(updates):
            progress(f"fine-tuning {plan.name}", update, updates)
            part = data[rng.integers(len(data), size=_BATCH)]
            source.fingerprints.add(pixels := part.pixels(source.shape))
            attacked, clean = torch.from_numpy(to_batch(pixels[: -_BATCH // 4])).to(device).split(_BATCH // 2)
            loss = partial(log_odds_of_error, labels=torch.from_numpy(part.labels[: len(attacked)]).to(device))
            steps, start = _ATTACK if threat.eps else [], threat.random_start(attacked, generator)
            examples = climb(answer, attacked, loss, threat, steps, start=start)
            images = torch.cat([examples, clean, distorted_copies(pixels[-_BATCH // 4 :], rng).to(device)])
            with torch.no_grad():
                wanted = teacher(images)
            optimizer.zero_grad()
            divergence(wanted, answer(images)).mean().backward()
            nn.utils.clip_grad_norm_(student.parameters(), 1)
            optimizer.step()
            schedule.step()
    return source.with_model(student.cpu())


@contextmanager
def _rounding(model: Model, quantizer: type[Quantizer]) -> Iterator[None]:
    """Each convolution but the first rounds as the target's will, except that ranges come from the batch."""
    timed = {layer.conv for layer in model.modules() if isinstance(layer, TimeLayer) and layer.timed}
    rounded = partial(_rounded_activations, symmetric=not quantizer.rounds_outputs)
    with ExitStack() as undo:
        for conv in [module for module in model.modules() if isinstance(module, nn.Conv2d)][1:]:
            weights = _RoundedWeights(quantizer.weight_levels, conv in timed)
            parametrize.register_parametrization(conv, "weight", weights)
            undo.callback(parametrize.remove_parametrizations, conv, "weight", leave_parametrized=False)
            undo.enter_context(conv.register_forward_pre_hook(lambda _, inputs: rounded(*inputs)))
            if quantizer.rounds_outputs:
                undo.enter_context(conv.register_forward_hook(lambda *given: rounded(given[-1])))
        yield


class _RoundedWeights(nn.Module):
    def __init__(self, levels: int, timed: bool) -> None:
        super().__init__()
        self._levels, self._exact = levels, int(timed)

    def forward(self, weight: Tensor) -> Tensor:
        time, rest = weight[:, : self._exact], weight[:, self._exact :]
        return torch.cat([time, _rounded(rest, rest.detach().abs().amax((1, 2, 3), keepdim=True) / self._levels)], 1)


def _rounded_activations(x: Tensor, *, symmetric: bool) -> Tensor:
    low, high = x.detach().aminmax()
    return _rounded(x, torch.maximum(-low, high) / 127 if symmetric else (high.clamp(min=0) - low.clamp(max=0)) / 255)


def _rounded(x: Tensor, step: Tensor) -> Tensor:
    """With a straight-through gradient."""
    step = step.clamp(min=1e-12)
    return x + ((x / step).round() * step - x).detach()
