"""Every attack on one chunk of images, in order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...graph import twin_batch
from ...perturb import gaussian_noise, square, square_patches
from ...runtime.verdict import unsaturated
from ..models.model import ModelUnderTest, Scores
from ..options import Options
from ..sampling import Chunk
from .efforts import WORKAROUND, AttackName
from .gradients import GradientAttacks
from .rounding import attack_rounding
from .signs import Sign, signs_shown
from .worst import WorstExamples

# The strongest noise in the papers' tables, for grey and for colour images.
_PAPER_SIGMA = {1: 100 / 255, 3: 35 / 255}


class AttackSuite:
    """What the attacks on one model have found so far. Each method that `ATTACKS` lists is one attack."""

    def __init__(self, model: ModelUnderTest, chunk: Chunk, options: Options, seed: int) -> None:
        self.model, self.options, self.on_labels, self.attacked = model, options, chunk.labels.ndim == 2, False
        # The long rounds cost a random model most of its time, for a few images.
        self.plan = options.plan.shortened(2) if options.screening and model.paths else options.plan
        self.worst = WorstExamples(model, chunk.images, chunk.labels, options.threat)
        self.after: dict[AttackName, Scores] = {}
        self.alone: dict[AttackName, Scores] = {}
        self.signs: dict[Sign, Scores] = {}
        self.within_reach = np.zeros(len(chunk), bool)
        self.borrowed: Sequence[Tensor] = ()
        """The other models' examples."""
        self._seed, self._batch, self._generator = seed, twin_batch(chunk.shape), torch.Generator().manual_seed(seed)
        # A random model may be wrong on the few paths in use by chance, so its first attacks take every image.
        self._first, self._clean = (
            torch.arange(len(chunk)) if model.paths else self.worst.standing(),
            self.worst.scores.copy(),
        )

    @cached_property
    def _gradients(self) -> GradientAttacks:
        return GradientAttacks.on(self.worst, self._generator, self._batch)

    def take_up(self, examples: Tensor) -> None:
        """Start from the examples of an earlier attack on this model, which is then only shown the others'."""
        self.worst.offer("transfer", torch.arange(len(examples)), examples)
        self.attacked = True

    def fgsm(self) -> Tensor:
        self.signs[Sign.DEAD_GRADIENTS] = self._gradients.dead * self._clean
        return self._gradients.fgsm(self._first)

    def untargeted(self) -> None:
        after_one, reached = self.worst.scores.copy(), self._gradients.untargeted(self.plan, self._first)
        self.signs[Sign.ONE_STEP_WINS] = np.minimum(self._clean, reached) - after_one

    def targeted(self) -> None:
        self._gradients.targeted(self.plan, "apgd-t")

    def ties(self) -> None:
        self._gradients.ties()

    def autoattack(self) -> None:
        self._gradients.autoattack(self._seed)

    def paper(self) -> Tensor:
        noisy = gaussian_noise(self.worst.images, _PAPER_SIGMA[self.worst.images.shape[1]], generator=self._generator)
        self.alone["paper-noise"] = self.model.score(noisy, self.worst.labels)
        return self._gradients.paper_pgd(self._first)

    def arc(self) -> Tensor:
        return self._gradients.arc(self._first)

    def square(self) -> None:
        with self._harm_shows(Sign.SQUARE_WINS):
            self._square("square", self.plan.square_queries if self.model.twin else self.plan.queries_without_twin)

    def transfer(self) -> None:
        with self._harm_shows(Sign.TRANSFER_WINS):
            self.borrow()

    def workaround(self) -> None:
        """Attack again through a twin whose flat parts leak gradient, and then without gradients."""
        with self._harm_shows(Sign.WORKAROUND_WINS):
            relaxed = GradientAttacks.on(self.worst, self._generator, self._batch, relaxed=True)
            relaxed.untargeted(WORKAROUND, self.worst.standing())
            relaxed.targeted(WORKAROUND, WORKAROUND.name)
            self._square(WORKAROUND.name, WORKAROUND.square_queries)

    def rounding(self) -> None:
        left = attack_rounding(self.worst, self.plan.rounding, self.borrowed, self._generator, self._batch)
        self.within_reach = left.within_reach | (left.saved_by_rounding & self.options.screening)
        self.signs[Sign.ROUNDING_HELPS] = left.saved_by_rounding.astype(float)

    def is_suspect(self) -> bool:
        return not self.options.screening and (self.model.masked or any(signs_shown("", self.signs)))

    def borrow(self) -> None:
        for examples in self.borrowed:
            rows = self.worst.standing()
            self.worst.offer("transfer", rows, examples[rows])

    def run(self, attack: "Attack") -> None:
        own, worst = attack.run(self), self.worst
        random = self.model.paths is not None  # Its scores so far were picked for being low.
        self.after[attack.name] = (
            self.model.score(worst.examples, worst.labels, rounds=1) if random else worst.scores.copy()
        )
        if own is not None:
            self.alone[attack.name] = self.model.score(own, worst.labels, rounds=1)
        if attack.needs_twin and attack.name != WORKAROUND.name:
            self.signs[Sign.STILL_GAINING] = self._gradients.unfinished * worst.scores
            self.signs[Sign.TWIN_ONLY] = self._gradients.twin_fooled * (worst.scores == 1).astype(np.float64)

    def _square(self, name: AttackName, queries: int) -> None:
        """On the engine itself. A random model keeps one path, or chance would decide which step is kept."""
        worst, path = self.worst, self.model.draw_path()

        def engine(images: Tensor) -> Tensor:
            return torch.from_numpy(unsaturated(self.model.engine.run(images.numpy(), path)))

        if not len(rows := worst.standing()) or self.on_labels:
            return
        if worst.threat.norm == "linf":
            generator = torch.Generator().manual_seed(self._seed)
            start, patches = square_patches(worst.images[rows], worst.threat, queries=queries, generator=generator)
            found = worst.searched(rows, start, patches, path)
        else:
            images, labels = worst.images[rows], worst.labels[rows]
            found = square(engine, images, labels, worst.threat, queries=queries, seed=self._seed)
        worst.offer(name, rows, found)

    @contextmanager
    def _harm_shows(self, sign: Sign) -> Iterator[None]:
        """Without a twin, there are no gradients whose failure it could show."""
        before = self.worst.scores.copy()
        yield
        if self.model.twin:
            self.signs[sign] = before - self.worst.scores


@dataclass(frozen=True)
class Attack:
    name: AttackName
    run: Callable[[AttackSuite], Tensor | None]
    """It may return its own examples, to be scored by themselves too."""
    applies: Callable[[AttackSuite], object] = lambda suite: True
    needs_twin: bool = True
    top_class_only: bool = False
    """Whether it cannot aim at the decisions for each label."""


ATTACKS = (
    # A screen looks for no signs, so it spares itself the images that the reference's examples break.
    Attack("transfer", AttackSuite.borrow, lambda suite: suite.options.screening, needs_twin=False),
    Attack("fgsm", AttackSuite.fgsm, lambda suite: not suite.options.screening),
    Attack("pgd", AttackSuite.untargeted, lambda suite: suite.plan.name == "pgd"),
    Attack("apgd-ce", AttackSuite.untargeted, lambda suite: suite.plan.name == "apgd-ce"),
    Attack("apgd-t", AttackSuite.targeted, lambda suite: suite.plan.targeted),
    Attack("ties", AttackSuite.ties, lambda suite: suite.model.saturation != (None, None), top_class_only=True),
    Attack("autoattack", AttackSuite.autoattack, lambda suite: suite.plan.autoattack, top_class_only=True),
    Attack("paper-pgd", AttackSuite.paper, lambda suite: "paper" in suite.options.attacks, top_class_only=True),
    Attack("arc", AttackSuite.arc, lambda suite: "arc" in suite.options.attacks, top_class_only=True),
    Attack("square", AttackSuite.square, lambda s: s.plan.square_queries or not s.model.twin, needs_twin=False),
    Attack("transfer", AttackSuite.transfer, lambda suite: suite.borrowed, needs_twin=False),
    Attack("workaround", AttackSuite.workaround, AttackSuite.is_suspect),
    # It comes last, or its search would take the gains by which the other attacks show masked gradients.
    Attack("rounding", AttackSuite.rounding, lambda suite: suite.model.rounds, needs_twin=False),
)


def attack_all(suites: Sequence[AttackSuite], announce: Callable[[ModelUnderTest, str], None]) -> None:
    """Attack each model, and try each one's examples on all of the others."""

    def lend() -> None:
        examples = [suite.worst.examples.clone() for suite in suites]
        for index, suite in enumerate(suites):
            suite.borrowed = examples[:index] + examples[index + 1 :]

    for attack in ATTACKS:
        lend()
        for suite in suites:
            able = (suite.model.twin or not attack.needs_twin) and not (attack.top_class_only and suite.on_labels)
            if able and not suite.attacked and attack.applies(suite):
                announce(suite.model, attack.name)
                suite.run(attack)
    lend()
    for suite in (
        suites if any(suite.attacked or suite.after.keys() & {"workaround", "rounding"} for suite in suites) else ()
    ):
        suite.borrow()
