"""The terms of a verdict, and those of a bundle, on which alone a verdict decides what the bundle serves."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from pydantic import Field

from .schema import Record
from .words import first_few

__all__ = [
    "CHECKS", "ON_LABELS", "BundleTerms", "CheckName", "DataSummary", "Effort", "Norm", "PixelGrid", "Terms", "Wording",
    "wording",
]  # fmt: skip

CheckName = str
"""A key of `CHECKS`. With `ON_LABELS` after it, the same check on a multi-label model's decision for each label."""
Effort = Literal["quick", "standard", "full"]
Norm = Literal["linf", "l2"]
PixelGrid = Literal["float", "uint8"]

ON_LABELS = "-labels"

_CLASSES_NAMED = 10
_NO_ATTACK = {
    None: "",
    "fragile": ", since the reference has no adversarial robustness to lose",
    "identical": ", since the file is the reference, byte for byte",
}


@dataclass(frozen=True)
class Wording:
    column: str
    images: str
    attacks: bool = False


CHECKS = {
    "clean": Wording("clean", "clean images"),
    "adversarial": Wording("robust", "attacked images", attacks=True),
    "corruption": Wording("corrupted", "corrupted images"),
}
"""Each row has a file of its name in `audit/checks/`. The rows are here so that a device can word a verdict."""


def wording(check: CheckName) -> Wording:
    row = CHECKS[plain := check.removesuffix(ON_LABELS)]
    return row if plain == check else Wording(f"{row.column} labels", f"labels of {row.images}", row.attacks)


def _attacks_last(checks: Sequence[CheckName]) -> list[CheckName]:
    return sorted((check for check in CHECKS if check in checks), key=lambda check: CHECKS[check].attacks)


class Terms(Record):
    """What a verdict is a verdict about."""

    eps: float | None
    """None when the checks include no attack, or while the audit has yet to choose."""
    norm: Norm
    pixels: PixelGrid
    """With uint8, examples had to survive being saved as 8-bit images."""
    effort: Effort
    checks: tuple[CheckName, ...]
    max_drop: float
    """A fraction, like every accuracy and drop in a record."""
    unattacked: Literal["fragile", "identical"] | None = None
    """Why the adversarial check was asked for, and did not apply."""
    model_labelled: bool = False
    """Whether the images had no labels, so that the reference's answers to them stood in for those."""
    multi_label: bool = False
    """Whether the model has a sigmoid for each class, so that each label's decision is judged too."""
    allow_missing_classes: bool = False

    @property
    def measured(self) -> list[CheckName]:
        """The checks that run, in their order. Clean images are scored even if the verdict does not rest on them."""
        plain = _attacks_last(["clean", *self.checks])
        return [*plain, *(check + ON_LABELS for check in plain if self.multi_label)]

    @property
    def judged(self) -> list[CheckName]:
        """The checks that the verdict rests on."""
        return [*self.checks, *(check for check in self.measured if check.endswith(ON_LABELS))]

    @property
    def measure(self) -> str:
        return "agreement" if self.model_labelled else "accuracy"

    def score_name(self, check: CheckName) -> str:
        plain = check.removesuffix(ON_LABELS)
        return f"{plain} {self.measure if plain == check else 'label agreement'}"

    @property
    def in_words(self) -> str:
        return f"{self.effort} effort" if self.eps is None else f"{self.budget}, {self.effort} effort"

    @property
    def budget(self) -> str:
        eps = self.eps or 0
        size = f"L2 eps {eps:.3g}" if self.norm == "l2" else f"L-infinity eps {255 * eps:.3g}/255 ({eps:.3g})"
        return size + " on 8-bit pixels" * (self.pixels == "uint8")

    @property
    def as_options(self) -> str:
        """The options of an audit on these terms."""
        checks = [check for check in CHECKS if check in self.checks or (self.unattacked and CHECKS[check].attacks)]
        return " ".join([
            *[f"--eps {self.eps!r} --norm {self.norm}"] * (self.eps is not None),
            *["--pixels uint8"] * (self.pixels == "uint8"),
            f"--checks {','.join(checks)} --max-drop {100 * self.max_drop:g} --effort {self.effort}",
            *["--allow-missing-classes"] * self.allow_missing_classes,
        ])  # fmt: skip

    def as_command(self, bundle: object, data: object, options: str) -> str:
        """Give the command of an audit on these terms, with further `options`, from a workstation on a device."""
        given = shlex.join([str(bundle), "--data", str(data)])
        return f"edgeproof audit {given} {self.as_options} {options} --on 'ssh DEVICE'"

    def coverage(self, missing_classes: Sequence[str] = ()) -> str:
        """Say what a verdict on these terms covers, and what it does not."""
        attacks = "attacks" if self.eps is None else f"attacks at {self.budget}"
        kinds = {c: attacks if CHECKS[c].attacks else CHECKS[c].images for c in _attacks_last([*CHECKS])}
        *most, last = [kind for check, kind in kinds.items() if check in self.checks] or self.checks
        text = f"{', '.join(most)} and {last}" if most else last
        if others := [kind for check, kind in kinds.items() if check not in self.checks]:
            text += f", but not {' or '.join(others)}{_NO_ATTACK[self.unattacked]}"
        if self.multi_label:
            text += "; it judges the top class, and each label's decision against the reference's"
        if self.model_labelled:
            text += "; the images are model-labelled, so it is about agreement with the reference, and not accuracy"
        if len(missing_classes) > _CLASSES_NAMED:
            text += f"; it leaves out {len(missing_classes):,} classes that the sample lacked"
        elif missing_classes:
            text += f"; it leaves out the classes that the sample lacked ({first_few(missing_classes, _CLASSES_NAMED)})"
        return text

    def with_attack(self, like: "Terms") -> "Terms":
        checks = tuple(check for check in CHECKS if check in (*self.checks, "adversarial"))
        return self.model_copy(
            update=like.model_dump(include={"eps", "norm", "pixels"}) | {"checks": checks, "unattacked": None}
        )

    def without_attack(self, why: Literal["fragile", "identical"]) -> "Terms":
        checks = tuple(check for check in self.checks if check != "adversarial")
        return self.model_copy(update={"eps": None, "checks": checks, "unattacked": why})

    def includes_attack_of(self, other: "Terms") -> bool:
        """Tell whether both have one budget, with this attacker at least as free. An eps that is left open fits any."""
        if self.eps is None or other.eps is None:
            return True
        same = self.norm == other.norm and math.isclose(self.eps, other.eps, rel_tol=0.01)
        return same and self.pixels in ("float", other.pixels)


class DataSummary(Record):
    """A few figures about an audit's images, by which other images of the same kind are recognised."""

    name: str
    classes: int
    images: int = Field(ge=1)
    traits: dict[str, tuple[float, float]]
    """The mean and the deviation, over that many images, of each of some figures from 0 to 1."""

    def unlike(self, other: "DataSummary") -> list[str]:
        """List the traits whose means are three tenths of a deviation apart, and then three standard errors more."""
        deviations = 0.3 + 3 * math.sqrt(1 / self.images + 1 / other.images)
        pairs = ((name, ours, other.traits.get(name, ours)) for name, ours in self.traits.items())
        return [name for name, (a, s), (b, t) in pairs if abs(a - b) > 0.02 + deviations * math.hypot(s, t) / 2**0.5]


class BundleTerms(Record):
    """The terms that a bundle's `ship` or its first audit gave it, or that the user has set since."""

    terms: Terms
    data: DataSummary | None
    stated: bool = True
    """False for a first audit's. The user may only have been trying it, so it excuses no FAIL on a further check."""

    @property
    def in_words(self) -> str:
        return self.terms.as_options + (f", on images like those of {self.data.name}" if self.data else "")

    def shortfalls(self, terms: Terms, data: DataSummary | None) -> Iterator[str]:
        """Name the ways in which a PASS on `terms` and `data` would not be one on the bundle's terms."""
        own, efforts = self.terms, get_args(Effort)
        smallest = own.eps is None or (own.norm == "linf" and own.eps < 1.01 / 255)  # Where fragility is decided.
        excused = terms.unattacked == "identical" or (terms.unattacked and smallest)
        if lacking := sorted({*own.checks} - {*terms.checks, *["adversarial"] * bool(excused)}):
            yield f"it leaves out the {' and '.join(lacking)} check{'s' * (len(lacking) > 1)}"
        if not terms.includes_attack_of(own):
            yield f"its attack is at {terms.budget}"
        if terms.max_drop > own.max_drop:
            yield f"it allows a drop of {100 * terms.max_drop:g} points"
        if efforts.index(terms.effort) < efforts.index(own.effort):
            yield f"its effort is only {terms.effort}"
        excuses_a_gap = terms.allow_missing_classes and not own.allow_missing_classes
        if excuses_a_gap and data and self.data and data.classes < self.data.classes:
            yield "its data has fewer of the classes"
        if own.model_labelled and not terms.model_labelled:
            yield "its images are labelled, and the bundle's were not"
        yield from self.other_images(terms, data)

    def other_images(self, terms: Terms, data: DataSummary | None) -> Iterator[str]:
        """Say why not even a FAIL on these images counts. Labels prove no less than the reference's answers do."""
        if terms.model_labelled and not self.terms.model_labelled:
            yield "its images are unlabelled, and the bundle's were not"
        elif data and self.data and (traits := data.unlike(self.data)):
            yield f"its images differ from the bundle's in {first_few(traits, 5)}"

    def is_failed_by(self, terms: Terms, data: DataSummary | None, fails_below: Mapping[CheckName, float]) -> bool:
        """Tell whether a FAIL on `terms` and `data` proves a loss that the bundle's terms do not allow either."""
        own = self.terms
        checks = {check for check in fails_below if check in own.judged or not self.stated}
        if not own.includes_attack_of(terms):
            checks -= {"adversarial", f"adversarial{ON_LABELS}"}
        if terms.effort == "quick" != own.effort:  # It draws only one corruption.
            checks -= {"corruption", f"corruption{ON_LABELS}"}
        return not any(self.other_images(terms, data)) and any(fails_below[check] > own.max_drop for check in checks)
