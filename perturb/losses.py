"""The losses that attacks climb. Each gives one value for each image, and none saturates on a confident model.

`labels` has each image's class. For a multi-label model it may instead have a row of booleans for each image, one for
each label. The model is then right only while each logit is on its label's side of zero.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Scorer = Callable[[Tensor], Tensor]
"""From [0, 1] images to logits. A random classifier draws its own randomness on each call."""
Loss = Callable[[Tensor], Tensor]

RIVALS = 9
"""How many wrong classes an attack aims at, as in AutoAttack."""


def margin(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """Measure how far the true class leads the target, or else the best other class."""
    logits, labels = _as_classes(logits, labels)
    rival = _others(logits, labels).amax(dim=1) if targets is None else _pick(logits, targets)
    return _pick(logits, labels) - rival


def log_odds_of_error(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the log-odds of a wrong answer, whose gradient has the direction of cross-entropy's."""
    logits, labels = _as_classes(logits, labels)
    return _others(logits, labels).logsumexp(dim=1) - _pick(logits, labels)


def divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """Compute KL(clean || attacked) for each image, from logits."""
    return functional.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)


def rivals(logits: Tensor, labels: Tensor) -> Tensor:
    """List up to `RIVALS` wrong classes for each image, the likeliest first."""
    logits, labels = _as_classes(logits, labels)
    return _others(logits.nan_to_num(), labels).topk(min(RIVALS, logits.shape[1] - 1)).indices


def loss_gradient(model: Scorer, images: Tensor, loss: Loss, *, draws: int = 1) -> tuple[Tensor, list[Tensor]]:
    """Return the gradient summed over `draws` calls (expectation over transformation, EOT), and each call's logits."""
    images = images.detach().requires_grad_()
    total, outputs = torch.zeros_like(images), []
    for _ in range(draws):
        with torch.enable_grad():
            logits = model(images)
            if logits.requires_grad:  # A comparison or an argmax cuts the graph: the gradient is then zero.
                total += torch.autograd.grad(loss(logits).sum(), images, materialize_grads=True)[0]
        outputs.append(logits.detach())
    return total, outputs


def _as_classes(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Restate rows of labels as classes: the true class 0 keeps every label, and each other class flips one."""
    if labels.ndim == 1:
        return logits, labels
    return functional.pad(torch.where(labels, -logits, logits), (1, 0)), labels.new_zeros(len(labels), dtype=torch.long)


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _others(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -math.inf)
