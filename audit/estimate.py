"""How long an audit will take, from a timed trial of each model."""

import time
from collections.abc import Sequence
from functools import partial

from ..perturb import fgsm
from ..perturb.arc import ROUNDS as ARC_ROUNDS
from ..perturb.autoattack import EOT_DRAWS
from ..perturb.losses import RIVALS
from .corruption import COPIES
from .efforts import PLANS, Ladder
from .options import Options
from .sampling import Chunk
from .subject import SCORING_PATHS, Subject
from .whitebox import ARC_MEMBERS

_CORRUPTING_SECONDS_A_PIXEL = 3e-7
_LATER_ROUNDS = 1.3
"""What all of an attack's rounds cost, against its first."""
_LATER_ROUNDING = 0.2
"""The share of the images that take the later rounds of the attack on the rounding."""


def seconds_an_image(subjects: Sequence[Subject], trial: Chunk, options: Options) -> float:
    copies = COPIES[options.terms.effort] if "corruption" in options.terms.checks else 0
    total = copies * _CORRUPTING_SECONDS_A_PIXEL * trial.pixels[0].size
    for subject in subjects:
        start = time.perf_counter()
        clean = subject.score(trial.images, trial.labels, rounds=1).mean()
        query = (time.perf_counter() - start) / len(trial)
        total += query * (subject.draws(SCORING_PATHS) + copies + 8 * options.attacked)
        if options.attacked and subject.twin is None:
            total += query * clean * PLANS[options.terms.effort].queries_without_twin / 2
        elif options.attacked:
            total += _attack_seconds(subject, trial, options, float(clean))
    return total


def in_words(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    minutes = round(seconds / 60)
    return f"about {minutes} minute{'s' * (minutes > 1)}" if minutes < 100 else f"about {seconds / 3600:.1f} hours"


def _attack_seconds(subject: Subject, trial: Chunk, options: Options, clean: float) -> float:
    plan, device = PLANS[options.terms.effort], subject.device
    step = partial(fgsm, subject.differentiable(), trial.images.to(device), trial.labels.to(device), options.threat)
    step()  # The first call also sets up its kernels.
    start = time.perf_counter()
    examples = step().cpu()
    middle = time.perf_counter()
    survivors = float(subject.compare(examples, trial.labels, subject.draw_paths(1))[0].mean())
    gradient, query = (middle - start) / len(trial), (time.perf_counter() - middle) / len(trial)

    firsts = [(plan.untargeted[0], 1), *((first, RIVALS) for first in plan.targeted[:1])]
    steps = _LATER_ROUNDS * sum(first.steps * subject.draws(first.draws) * runs for first, runs in firsts)
    steps += plan.autoattack * (200 * EOT_DRAWS if subject.paths else 100 * (1 + 2 * RIVALS))
    steps += ("arc" in options.attacks) * ARC_ROUNDS * RIVALS * subject.draws(ARC_MEMBERS)
    queries = plan.square_queries
    if subject.rounds:
        steps += 2 * _expected_length(plan.rounding.steps)
        queries += _expected_length(plan.rounding.queries)
    standing = clean / 2 if options.terms.eps is None else survivors
    return gradient * (10 * clean + steps * standing) + query * queries * standing


def _expected_length(ladder: Ladder) -> float:
    first, *later = (length for length, _ in ladder)
    return first + _LATER_ROUNDING * sum(later)
