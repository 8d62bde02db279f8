"""AutoAttack's parts (Croce and Hein 2020), from pyautoattack, made safe to call.

The library reseeds torch's global generator, takes a tie for a win, and assumes ten classes and square images.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from pyautoattack.square import SquareAttack
from torch import Tensor
from torch.nn import functional

from .losses import RIVALS, Scorer
from .patches import FULL_SQUARE
from .threat import Threat, on_grid

EOT_DRAWS = 20

_NORMS = {"linf": "Linf", "l2": "L2"}
_QUIET = logging.Logger("pyautoattack", logging.CRITICAL)  # It warns of zero gradients, which callers check.


def gradient_parts(
    model: Scorer, threat: Threat, *, classes: int, random: bool, seed: int
) -> list[Callable[[Tensor, Tensor], Tensor]]:
    """Return AutoAttack's gradient attacks, each as a function from images and labels to examples.

    `square` with 5,000 queries completes the standard version.
    The DLR loss needs three classes, and its targeted form four. With fewer, those parts are left out.
    """
    options: dict[str, Any] = {"eps": threat.radius, "norm": _NORMS[threat.norm], "n_iter": 100, "seed": seed}
    model, targets = _as_served(model, threat), min(RIVALS, classes - 1)
    attacks: list[Any]
    if random:
        losses = ["ce", "dlr"] if classes >= 3 else ["ce"]
        attacks = [APGDAttack(model, loss=loss, eot_iter=EOT_DRAWS, logger=_QUIET, **options) for loss in losses]
    else:
        attacks = [APGDAttack(model, logger=_QUIET, **options)]
        if classes >= 4:
            attacks.append(APGDAttack_targeted(model, n_target_classes=targets, logger=_QUIET, **options))
        attacks.append(FABAttack_PT(model, targeted=True, n_target_classes=targets, **options))

    def part(attack: Any) -> Callable[[Tensor, Tensor], Tensor]:
        def run(images: Tensor, labels: Tensor) -> Tensor:
            with _seeded(seed):
                # Otherwise it would stop at the first draw on which a random model is wrong.
                return attack.perturb(images, labels, **({"best_loss": True} if random else {})).detach()

        return run

    return [part(attack) for attack in attacks]


def square(model: Scorer, images: Tensor, labels: Tensor, threat: Threat, *, queries: int, seed: int) -> Tensor:
    """Run the Square attack (Andriushchenko et al. 2020), which needs no gradients. Return each image's best point."""
    height, width = images.shape[2:]
    # Its L2 version tiles a square five by five, and breaks on small sides that five does not divide.
    side = next(side for side in count(max(height, width, 10)) if side // (side // 5) == 5)
    canvas = functional.pad(images, (0, side - width, 0, side - height)) if threat.norm == "l2" else images
    served = _as_served(model, threat)

    def predict(points: Tensor) -> Tensor:
        logits = served(points[:, :, :height, :width]).nan_to_num()
        winners = logits.argmax(dim=1, keepdim=True)
        return logits.scatter(1, winners, logits.gather(1, winners).nextafter(torch.tensor(torch.inf)) + 1e-12)

    attack: Any = SquareAttack(
        predict, norm=_NORMS[threat.norm], n_queries=queries, eps=threat.radius, resc_schedule=queries < FULL_SQUARE
    )
    attack.init_hyperparam(canvas)
    with _seeded(seed):
        return attack.attack_single_run(canvas, labels)[1][:, :, :height, :width]


def _as_served(model: Scorer, threat: Threat) -> Scorer:
    """The library does not know of the grid, so the model rounds for it. In L2 that would erase small changes."""
    return (
        (lambda x: model(on_grid(x).detach() + (x - x.detach()))) if threat.uint8 and threat.norm == "linf" else model
    )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(range(torch.cuda.device_count())), torch.no_grad():
        torch.manual_seed(seed)
        yield
