"""Every attack on one model and one chunk of images, in order, with the signs that they failed."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..perturb import gaussian_noise
from ..perturb.autoattack import square
from . import rounding
from .doubts import shows
from .efforts import PLANS, WORKAROUND
from .options import Options
from .subject import Scores, Subject, unsaturated
from .tally import AFTER, ALONE, SIGN, WITHIN_REACH, Values
from .whitebox import WhiteBox
from .worst import Worst

# The strongest noise in the papers' tables, for grey and for colour images.
_PAPER_SIGMA = {1: 100 / 255, 3: 35 / 255}


class Assault:
    def __init__(
        self, subject: Subject, images: Tensor, labels: Tensor, options: Options, seed: int, batch: int
    ) -> None:
        self.worst = Worst(subject, images, labels, options.threat)
        self.values: Values = {}
        self._within_reach = np.zeros(len(images), bool)
        self._subject, self._options, self._plan = subject, options, PLANS[options.terms.effort]
        self._seed, self._batch = seed, batch
        self._generator = torch.Generator().manual_seed(seed)
        # A random model may be wrong on the few paths in use by chance, so its first attacks take every image.
        self._first = torch.arange(len(images)) if subject.paths else self.worst.standing()

    def white_box(self, announce: Callable[[str], None]) -> None:
        if self._subject.twin is None:
            return
        worst, plan, named = self.worst, self._plan, self._options.attacks
        box, clean = WhiteBox(worst, self._generator, self._batch), worst.scores.copy()
        self.values[SIGN + "dead gradients"] = box.dead * clean

        announce(plan.name)
        one_step = box.fgsm(self._first)
        after_one = worst.scores.copy()
        self._note("fgsm", alone=one_step)
        after_many = np.minimum(clean, box.untargeted(plan.name, plan.attack, plan.untargeted, self._first))
        self.values[SIGN + "one step beats many"] = after_many - after_one
        self._note(plan.name)
        if plan.targeted:
            announce("apgd-t")
            box.targeted("apgd-t", plan.attack, plan.targeted)
            self._note("apgd-t")
        if self._subject.twin.rails != (None, None):
            box.ties()
            self._note("ties")
        if plan.autoattack:
            announce("autoattack")
            box.autoattack(self._seed)
            self._note("autoattack")
        if "paper" in named:
            announce("paper")
            noisy = gaussian_noise(worst.images, _PAPER_SIGMA[worst.images.shape[1]], generator=self._generator)
            self.values[ALONE + "paper-noise"] = self._subject.score(noisy, worst.labels)
            self._note("paper-pgd", alone=box.paper_pgd(self._first))
        if "arc" in named:
            announce("arc")
            self._note("arc", alone=box.arc(self._first))
        self.values[SIGN + "loss still falling"] = box.unfinished * worst.scores
        self.values[SIGN + "twin only"] = box.twin_fooled * (worst.scores == 1).astype(np.float64)

    def black_box(self, announce: Callable[[str], None]) -> None:
        if self._subject.twin is None:
            announce("square")
            self._square("square", self._plan.queries_without_twin)
            self._note("square")
        elif self._plan.square_queries:
            announce("square")
            self.values[SIGN + "square wins"] = self._harm(partial(self._square, "square", self._plan.square_queries))
            self._note("square")

    def transfer(self, examples: Sequence[Tensor]) -> None:
        if examples:
            harm = self._harm(partial(self.borrow, examples))
            if self._subject.twin:
                self.values[SIGN + "transfer wins"] = harm
            self._note("transfer")

    def borrow(self, examples: Sequence[Tensor]) -> None:
        """Try other models' examples."""
        for theirs in examples:
            rows = self.worst.standing()
            self.worst.offer("transfer", rows, theirs[rows])

    def work_round(self, announce: Callable[[str], None]) -> bool:
        """On any sign, attack again through a twin whose flat parts leak gradient, and then without gradients."""
        signs = [shows(name.removeprefix(SIGN), rows) for name, rows in self.values.items() if name.startswith(SIGN)]
        alarmed, before = self._subject.masked or self._subject.suspect or any(signs), self.worst.scores.copy()
        if alarmed:
            announce("working round masked gradients")
            box = WhiteBox(self.worst, self._generator, self._batch, relaxed=True)
            box.untargeted(WORKAROUND.name, WORKAROUND.attack, WORKAROUND.untargeted, self.worst.standing())
            box.targeted(WORKAROUND.name, WORKAROUND.attack, WORKAROUND.targeted)
            self._square(WORKAROUND.name, WORKAROUND.square_queries)
        self.values[SIGN + "workaround wins"] = before - self.worst.scores
        self.values["worked round"] = np.full(len(before), alarmed)
        if alarmed:
            self._note(WORKAROUND.name)
        else:  # Another chunk may need it, and every value must cover them all.
            self.values[AFTER + WORKAROUND.name] = [v for name, v in self.values.items() if name.startswith(AFTER)][-1]
        return alarmed

    def attack_rounding(self, borrowed: Sequence[Tensor], announce: Callable[[str], None]) -> bool:
        """It comes last, or its search would take the gains by which the other attacks show masked gradients."""
        if self._subject.rounds:
            announce(rounding.NAME)
            left = rounding.attack_rounding(self.worst, self._plan.rounding, borrowed, self._generator, self._batch)
            self._within_reach, self.values[SIGN + "rounding helps"] = left.within_reach, 1.0 * left.saved_by_rounding
            self._note(rounding.NAME)
        return self._subject.rounds

    def finish(self) -> Values:
        worst = self.worst
        examples = worst.examples.permute(0, 2, 3, 1).numpy()
        scores = self._subject.score(worst.examples, worst.labels)
        presumed = self._within_reach & (scores > 0)
        return self.values | {
            "adversarial": scores * ~presumed,
            WITHIN_REACH: presumed,
            "adversarial answer": self._subject.answers(worst.examples),
            "found by": np.where(presumed, WITHIN_REACH, worst.found_by),
            "examples": np.rint(255 * examples).astype(np.uint8) if worst.threat.uint8 else examples,
        }

    def _square(self, name: str, queries: int) -> None:
        """On the engine itself. A random model keeps one path, or chance would decide which step is kept."""
        worst, path = self.worst, self._subject.draw_paths(1)[0]

        def engine(images: Tensor) -> Tensor:
            return unsaturated(self._subject.engine.run(images.numpy(), path))

        if len(rows := worst.standing()):
            found = square(
                engine, worst.images[rows], worst.labels[rows], worst.threat, queries=queries, seed=self._seed
            )
            worst.offer(name, rows, found)

    def _harm(self, attack: Callable[[], None]) -> Scores:
        before = self.worst.scores.copy()
        attack()
        return before - self.worst.scores

    def _note(self, attack: str, *, alone: Tensor | None = None) -> None:
        worst = self.worst
        self.values[AFTER + attack] = self._subject.score(worst.examples, worst.labels, rounds=1)
        if alone is not None:
            self.values[ALONE + attack] = self._subject.score(alone, worst.labels, rounds=1)


def attack_all(assaults: Sequence[Assault], announce: Callable[[Subject, str], None]) -> None:
    """Attack each model, and try each one's examples on all of the others."""

    def others() -> list[list[Tensor]]:
        examples = [assault.worst.examples.clone() for assault in assaults]
        return [examples[:index] + examples[index + 1 :] for index in range(len(assaults))]

    for assault in assaults:
        assault.white_box(partial(announce, assault.worst.subject))
        assault.black_box(partial(announce, assault.worst.subject))
    for assault, examples in zip(assaults, others(), strict=True):
        assault.transfer(examples)
    alarms = [assault.work_round(partial(announce, assault.worst.subject)) for assault in assaults]
    rounded = [
        assault.attack_rounding(examples, partial(announce, assault.worst.subject))
        for assault, examples in zip(assaults, others(), strict=True)
    ]
    if any(alarms + rounded):
        for assault, examples in zip(assaults, others(), strict=True):
            assault.borrow(examples)
