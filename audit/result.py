"""What an audit found. `--json` prints exactly this; accuracies, errors and drops are fractions."""

from datetime import date
from typing import Literal

from pydantic import Field, computed_field

from ..runtime.engines import EngineIdentity
from ..runtime.schema import Record
from ..runtime.terms import CheckName, DataSummary, Terms
from ..runtime.verdict import Drop, Verdict


class CorruptionErrors(Record):
    """Error rates on the corrupted copies that were drawn."""

    by_severity: dict[str, tuple[float | None, ...]]
    by_corruption: dict[str, float]
    by_group: dict[str, float]
    mce: float | None
    """The plain mean over the 15 corruptions. None unless each of them was drawn."""
    relative_mce: float | None
    """The mean of each corruption's error divided by the reference's."""


class ClassAccuracy(Record):
    name: str
    images: int
    clean: float
    robust: float | None = None


class WorstClass(Record):
    name: str
    check: CheckName
    images: int
    reference: float
    candidate: float
    drop: Drop


class WorstCorruption(Record):
    """Accuracies under the corruption that cost a candidate most."""

    name: str
    reference: float
    candidate: float


class Measurement(Record):
    name: str
    sha256: str
    bytes: int
    engine: EngineIdentity
    latency_ms: float
    """The median time of a call with one image."""
    scores: dict[CheckName, float]
    """The mean of each check that ran."""
    clean: float
    corrupted: float | None = None
    robust: float | None = None
    """Against each image's worst example from any attack on any model. A stronger attack may find less."""
    after: dict[str, float] = Field(default_factory=dict)
    """The accuracy left after each attack, in the order in which they ran."""
    alone: dict[str, float] = Field(default_factory=dict)
    """The accuracy under FGSM, and under each attack that was asked for by name, by itself."""
    curve: tuple[tuple[float, float], ...]
    """Pairs of an eps and the accuracy there, from a short attack on a few images. Measured for the report only."""
    by_class: tuple[ClassAccuracy, ...]
    within_reach: int = 0
    """The images that `robust` counts as lost since the attack on its rounding was still closing in on them."""
    corruption_errors: CorruptionErrors | None = None
    doubts: tuple[str, ...]
    """Why its figures may be too good."""


class Judgement(Record):
    verdict: Verdict
    drops: dict[CheckName, Drop]
    reasons: tuple[str, ...]
    """Why the verdict is not a pass."""
    collapses: dict[CheckName, float]
    final: bool = Field(default=True, exclude=True)
    """False if more images could still settle it."""


class Judged(Judgement, Measurement):
    """A candidate, with its verdict."""

    unchanged: bool
    """Whether it is the reference itself: the same bytes, fed in the same way, on the same engine."""
    fp32_latency_ms: float | None
    """That of a bundle's `fp32` on the same engine, audited or not."""
    worst_class: WorstClass | None
    worst_corruption: WorstCorruption | None = None


class NotAudited(Record):
    name: str
    reason: str


class AuditResult(Record):
    format_version: Literal[1, 2] = 1
    model: str
    """What the reference was made from."""
    created: date
    verdict: Verdict | None
    """The worst of the candidates' verdicts."""
    samples: int
    curve_images: int
    eps: float | None
    terms: Terms
    missing_classes: tuple[str, ...] = ()
    """The model's classes that the sample had no image of."""
    alpha: float
    """The error rate of each bound: 5%, shared between the planned sample sizes."""
    seed: int
    data: str
    data_summary: DataSummary | None = None
    corruptions: Literal["re-created", "CIFAR-10-C"] | None
    engine: EngineIdentity
    """The one that judged the last candidate."""
    twin_device: str | None
    reference: Measurement
    candidates: tuple[Judged, ...]
    fp32_latency_ms: float | None = None
    """The last candidate's."""
    not_audited: tuple[NotAudited, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    """Where the bundle will not serve what the verdict suggests."""

    @computed_field
    @property
    def covers(self) -> str:
        return self.terms.coverage(self.missing_classes)

    @property
    def slower_than_fp32(self) -> list[Judged]:
        return [row for row in self.candidates if row.latency_ms > (row.fp32_latency_ms or row.latency_ms)]

    @property
    def unchanged(self) -> bool:
        """Whether it only compared the reference with itself."""
        return bool(self.candidates) and all(row.unchanged for row in self.candidates)

    @property
    def engines(self) -> list[EngineIdentity]:
        """The engines that judged the candidates, or else the reference."""
        return list(dict.fromkeys(row.engine for row in self.candidates or self.models))

    @property
    def models(self) -> tuple[Measurement, ...]:
        return self.reference, *self.candidates

    @property
    def attacks(self) -> list[str]:
        """The attacks that ran on any model, in order."""
        fullest = sorted((model.after for model in self.models), key=len, reverse=True)
        return list(dict.fromkeys(attack for after in fullest for attack in after))
