"""Teaching a cheaper graph to answer as the original does, by training its twin."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ..graph import Twin, exact_arithmetic, has_bfloat16, twin_batch
from ..perturb import Threat, climb, divergence, log_odds_of_error
from ..runtime.engines import Logits
from ..runtime.images import Batch, Pixels, to_batch
from ..runtime.paths import Paths
from ..runtime.schema import Activation, InputShape
from .distort import distorted_copies, moved_copies
from .muon import Muon
from .rounding import with_safe_pairs

MOST_UPDATES = 20_000

_BATCHES = 16, 64
_WARM_UP = 0.05
_AMPLE_UPDATES, _AMPLE_IMAGES = 2000, 50_000
"""With fewer of either, a graph that relearns cannot find its way back from far, so its rate is lower by as much."""
_LEAST_RATE = 1e-3
_MUON_GAIN = 2.5


@dataclass(frozen=True)
class TrainingPlan:
    """The settings for training a graph, which depend on how much the graph has to learn."""

    rate: float
    """A share of each tensor's size."""
    updates: int
    epochs: int
    attack: tuple[float, ...]
    """The steps of its attack on itself, as shares of eps."""
    least_seconds: float
    """Any less is not worth starting."""
    labels: float = 0.1
    """Their weight beside the original's answers. More makes the copy differ on more images, and widens its bound."""
    temperature: float = 1
    """Above 1, it learns the order of the unlikely classes too."""
    relearns: bool = False
    """Whether it has lost so much that it needs larger batches, shifted and mirrored images, and Muon."""


ROUNDING = TrainingPlan(rate=3e-3, updates=300, epochs=10, attack=(0.8,) * 3, least_seconds=30)
FEWER_STEPS = TrainingPlan(rate=2e-2, updates=600, epochs=10, attack=(0.8,) * 3, least_seconds=30)
SHRINKING = TrainingPlan(
    rate=3e-2,
    updates=MOST_UPDATES,
    epochs=30,
    attack=(1.25,),
    least_seconds=120,
    labels=0.5,
    temperature=3,
    relearns=True,
)


@dataclass(frozen=True)
class Teacher:
    answers: Callable[[Batch], Logits]
    take: Callable[[NDArray[np.int64]], tuple[Pixels, NDArray[np.int64]]]
    """The pixels and labels at some positions below `images`."""
    images: int
    threat: Threat
    activation: Activation = "softmax"


@exact_arithmetic()
def distil(
    model: ir.Model,
    teacher: Teacher,
    training: TrainingPlan,
    *,
    paths: Paths | None = None,
    seconds: float = math.inf,
    progress: Callable[[float], None] = lambda share: None,
) -> ir.Model:
    """Train a copy of `model` to answer as `teacher` does, and return the copy.

    The copy learns on clean and distorted images, and on examples made against itself. It rounds as its graph does.
    The learning rate falls to nothing by the end of the training or of the `seconds`, whichever comes first.
    """
    batch, channels, height, width = list(model.graph.inputs[0].shape or ())
    shape = InputShape.model_validate({"channels": channels, "height": height, "width": width})
    twin = Twin(model, batch=batch if isinstance(batch, int) else None, trainable=True)
    size, rng = int(np.clip(2 * twin_batch(shape), *_BATCHES)) * (1 + training.relearns), np.random.default_rng(0)
    generator, threat, device = torch.Generator().manual_seed(0), teacher.threat, twin.device
    # Integer levels would not survive 8 bits of precision.
    halved = partial(torch.autocast, device.type, torch.bfloat16, has_bfloat16(device) and not twin.has_grid, False)

    def student(images: Tensor) -> Tensor:
        with halved():
            images = images.contiguous(memory_format=torch.channels_last)
            return twin.logits(images, paths.draw(rng) if paths else None).float()

    updates = min(MOST_UPDATES, training.updates, 1 + training.epochs * teacher.images // size)
    optimizers, heat, start = _optimizers(twin, training), training.temperature, time.monotonic()
    for update in itertools.count():
        if (done := max((update + 0.5) / updates, (time.monotonic() - start) / seconds)) >= 1:
            break
        progress(done)
        pixels, labels = teacher.take(rng.integers(teacher.images, size=size))
        pixels, labelled = moved_copies(pixels, rng) if training.relearns else pixels, size - size // 4
        images, labels = (torch.from_numpy(each[:labelled]).to(device) for each in (to_batch(pixels), labels))
        if threat.eps:
            attacked, loss = images[: size // 2], partial(log_odds_of_error, labels=labels[: size // 2])
            twin.requires_grad_(False)
            first = threat.random_start(attacked, generator)
            found = climb(student, attacked, loss, threat, training.attack, start=first)
            images = torch.cat([found, images[size // 2 :]])
        images = torch.cat([images, distorted_copies(pixels[labelled:], rng).to(device)])
        wanted = torch.from_numpy(teacher.answers(images.cpu().numpy())).to(device)
        twin.requires_grad_().zero_grad()
        logits = student(images)
        apart = heat**2 * divergence(wanted / heat, logits / heat).mean()
        if teacher.activation == "sigmoid":  # That loss is blind to a shift of all the logits, which turns labels off.
            apart += functional.binary_cross_entropy_with_logits(logits, wanted.sigmoid(), reduction="sum") / size
        (apart + training.labels * _missed(logits[:labelled], wanted[:labelled], labels)).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1)
        ample = min(1, (update + 0.5) / done / _AMPLE_UPDATES, teacher.images / _AMPLE_IMAGES)
        ample = ample if training.relearns else 1
        rate = max(_LEAST_RATE, training.rate * ample) * min(done / _WARM_UP, math.cos(done * math.pi / 2) ** 2)
        for optimizer, gain in optimizers:
            optimizer.param_groups[0]["lr"] = gain * rate
            with halved():
                optimizer.step()
    return with_safe_pairs(twin.written_back())


def _optimizers(twin: Twin, training: TrainingPlan) -> list[tuple[torch.optim.Optimizer, float]]:
    """Each with its multiple of the learning rate."""
    kernels = dict.fromkeys(p for p in twin.parameters() if training.relearns and p.ndim == 4 and min(p.shape[:2]) > 1)
    others = [p for p in twin.parameters() if p not in kernels]
    adam = [(torch.optim.Adam(others, fused=True), 1.0)] if others else []
    return [*adam, (Muon(kernels, weight_decay=0), _MUON_GAIN)] if kernels else [*adam]


def _missed(logits: Tensor, wanted: Tensor, labels: Tensor) -> Tensor:
    """How much less sure of the labels it is than the original, where it is less sure."""
    ours, theirs = (functional.cross_entropy(each, labels, reduction="none") for each in (logits, wanted))
    return (ours - theirs).relu().mean()
