"""Per-image scores for every model in an audit, on the same images."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..perturb import fgsm, gaussian_noise, loss_gradient, pgd, project
from ..runtime.verdict import Check
from .subject import COMPARING_PATHS, Scores, Subject

NOISE_SIGMA = 0.1


@dataclass
class Tally:
    """One model's named per-image values, gathered a batch at a time.

    A check's name holds the scores that the verdict rests on. The others describe how the attacks went.
    """

    _parts: dict[str, list[Scores]] = field(default_factory=lambda: defaultdict(list))

    def add(self, name: str, values: Scores) -> None:
        self._parts[name].append(values)

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> Scores:
        return np.concatenate(self._parts[name])

    def mean(self, name: str) -> float | None:
        return float(self[name].mean()) if name in self else None

    def starting_with(self, prefix: str) -> list[str]:
        return [name for name in self._parts if name.startswith(prefix)]


def measure(
    tallies: dict[Subject, Tally],
    images: Tensor,
    labels: Tensor,
    *,
    checks: Collection[Check],
    eps: float | None,
    generator: torch.Generator,
) -> None:
    """Add one batch to every model's tally."""
    noisy = gaussian_noise(images, NOISE_SIGMA, generator=generator)
    for subject, tally in tallies.items():
        tally.add("clean", subject.score(images, labels))
        if "corruption" in checks:
            tally.add("corruption", subject.score(noisy, labels))
    if eps is not None:
        _attack(tallies, images, labels, eps, generator)


def _attack(
    tallies: dict[Subject, Tally], images: Tensor, labels: Tensor, eps: float, generator: torch.Generator
) -> None:
    paths = {subject: subject.draw_paths(COMPARING_PATHS) for subject in tallies}
    clean = {subject: subject.compare(images, labels, paths[subject]) for subject in tallies}
    # An image that every model already gets wrong needs no attack.
    standing = torch.from_numpy(np.any([scores > 0 for scores, _ in clean.values()], axis=0))
    proposals = {subject: _propose(subject, images, labels, standing, eps, generator) for subject in tallies}

    for subject, tally in tallies.items():
        tried = [(images, *clean[subject])]
        for source, examples in proposals.items():
            for attack, example in examples.items():
                scores, margins = subject.compare(example, labels, paths[subject])
                tried.append((example, scores, margins))
                name = attack if source is subject else f"transfer/{attack} on {source.name}"
                tally.add(name, np.minimum(scores, clean[subject][0]))
        tally.add("adversarial", subject.score(_worst(tried), labels))

        on_twin = subject.twin_score(proposals[subject]["pgd"], labels, paths[subject])
        tally.add("pgd on the twin", np.minimum(on_twin, clean[subject][0]))
        gradient, _ = loss_gradient(subject.differentiable, images, labels)
        usable = gradient.flatten(1).isfinite().all(dim=1) & gradient.flatten(1).any(dim=1)
        tally.add("no gradient", ~usable.numpy() * clean[subject][0])


def _propose(
    subject: Subject, images: Tensor, labels: Tensor, chosen: Tensor, eps: float, generator: torch.Generator
) -> dict[str, Tensor]:
    """Each attack's examples, clipped to the threat model whatever the attack returned."""
    examples = {"fgsm": images.clone(), "pgd": images.clone()}
    if chosen.any():
        model, x, y, draws = subject.differentiable, images[chosen], labels[chosen], subject.eot_draws
        examples["fgsm"][chosen] = fgsm(model, x, y, eps=eps, draws=draws)
        examples["pgd"][chosen] = pgd(model, x, y, eps=eps, draws=draws, generator=generator)
    return {attack: project(example, images, eps) for attack, example in examples.items()}


def _worst(tried: Sequence[tuple[Tensor, Scores, Scores]]) -> Tensor:
    """For each image, the example with the lowest score, and among those the lowest margin."""
    examples, scores, margins = zip(*tried, strict=True)
    choice = np.lexsort((np.stack(margins), np.stack(scores)), axis=0)[0]
    return torch.stack(examples)[choice.tolist(), range(len(choice))]
