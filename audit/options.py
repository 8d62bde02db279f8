"""Checking an audit's options before any work is done."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from ..perturb import Threat
from ..runtime.errors import InputError, check_choices
from ..runtime.terms import CHECKS, CheckName, Effort, Norm, PixelGrid, Terms
from .attacks.efforts import PLANS, SCREEN, AttackPlan

NamedAttack = Literal["paper", "arc"]

ALL_CHECKS = tuple(CHECKS)

_LARGEST_L2 = 1000


@dataclass(frozen=True)
class Options:
    terms: Terms
    """They have no eps yet if none was given."""
    attacks: tuple[NamedAttack, ...] = ()
    samples: int | None = None
    seed: int = 0
    screening: bool = False
    """Whether the checks are shortened, to predict an audit."""

    @property
    def plan(self) -> AttackPlan:
        return SCREEN if self.screening else PLANS[self.terms.effort]

    @property
    def attacked(self) -> bool:
        return "adversarial" in self.terms.checks

    @property
    def threat(self) -> Threat:
        return Threat(self.terms.eps or 0, self.terms.norm, self.terms.pixels == "uint8")

    def with_terms(self, **changes: object) -> "Options":
        return replace(self, terms=self.terms.model_copy(update=changes))

    def unattacked(self, why: Literal["fragile", "identical"]) -> "Options":
        return replace(self, terms=self.terms.without_attack(why))

    @property
    def attack_is_optional(self) -> bool:
        """Whether the adversarial check may be found not to apply: the user gave it no eps, attack or sole say."""
        return self.attacked and self.terms.eps is None and not self.attacks and len(self.terms.checks) > 1


def check_options(
    eps: float | None = None,
    norm: Norm = "linf",
    pixels: PixelGrid = "float",
    effort: Effort = "standard",
    attacks: Sequence[NamedAttack] = (),
    checks: Sequence[CheckName] = ALL_CHECKS,
    max_drop: float = 2.0,
    samples: int | None = None,
    seed: int = 0,
    allow_missing_classes: bool = False,
) -> Options:
    """Check an audit's options, and gather them. `max_drop` is in points."""
    check_choices("norm", [norm], Norm)
    check_choices("pixel grid", [pixels], PixelGrid)
    check_choices("effort", [effort], Effort)
    check_choices("attack", attacks, NamedAttack)
    if eps is not None and norm == "linf" and not 0 <= eps < 1:
        hint = f"; did you mean {eps:g}/255?" if 1 <= eps < 255 else ""
        raise InputError(f"eps is a share of the pixel range, from 0 to below 1, and is {eps:g}{hint}")
    if eps is not None and not 0 <= eps <= _LARGEST_L2:
        raise InputError(f"an L2 eps is a length with pixels in [0, 1], from 0 to {_LARGEST_L2}, and is {eps:g}")
    if not checks or not set(checks) <= set(CHECKS):
        raise InputError(f"the checks must be some of {','.join(CHECKS)}, not {','.join(checks)!r}")
    if attacks and "adversarial" not in checks:
        raise InputError(f"the {attacks[0]} attack needs the adversarial check")
    if "arc" in attacks and norm != "linf":
        raise InputError("the arc attack is for the linf norm only")
    if not 0 < max_drop <= 20:
        raise InputError(f"the allowed drop is in points of accuracy, above 0 and up to 20, and is {max_drop:g}")
    if samples is not None and samples < 1:
        raise InputError(f"an audit needs at least one image, not {samples}")
    if seed < 0:
        raise InputError(f"the seed cannot be negative, and is {seed}")
    terms = Terms(
        eps=eps if "adversarial" in checks else None,
        norm=norm,
        pixels=pixels,
        effort=effort,
        checks=tuple(check for check in CHECKS if check in checks),
        max_drop=round(max_drop / 100, 12),
        allow_missing_classes=allow_missing_classes,
    )
    named = tuple(name for name in get_args(NamedAttack) if name in attacks)
    return Options(terms, named, samples, seed)
