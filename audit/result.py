"""What an audit found. `--json` prints exactly this; accuracies and drops are fractions."""

from typing import Literal

from ..runtime.engines import EngineIdentity
from ..runtime.schema import Record
from ..runtime.verdict import Check, Drop, Terms, Verdict


class Measurement(Record):
    name: str
    sha256: str
    bytes: int
    latency_ms: float
    """The median time of a call with one image."""
    clean: float
    noise: float | None
    fgsm: float | None
    pgd: float | None
    robust: float | None
    """Against each image's worst example from any attack on any model. A stronger attack may find less."""


class Candidate(Measurement):
    verdict: Verdict
    drops: dict[Check, Drop]
    reasons: tuple[str, ...]
    """Why the verdict is not a pass."""


class NotAudited(Record):
    name: str
    reason: str


class AuditResult(Record):
    format_version: Literal[1] = 1
    verdict: Verdict | None
    """The worst of the candidates' verdicts."""
    samples: int
    eps: float | None
    terms: Terms
    alpha: float
    """The error rate of each bound: 5%, shared between the planned sample sizes."""
    seed: int
    data: str
    engine: EngineIdentity
    reference: Measurement
    candidates: tuple[Candidate, ...]
    not_audited: tuple[NotAudited, ...]
    notes: tuple[str, ...]
