"""What `ship` tried and what it shipped. `--json` prints exactly this; accuracies and drops are fractions."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from ...audit import AuditResult
from ...runtime.manifest import Tuning
from ...runtime.schema import Precision, Record
from ...runtime.terms import CheckName, Terms
from ...runtime.verdict import Drop, Verdict


def label(name: str, tuning: Tuning) -> str:
    """Name a graph of a search: by its variant, and by the repairs that it has had."""
    blocks, calibration = len(tuning.float_blocks), ["stressed"] * (tuning.stressed and name.startswith("int8"))
    calibration += [tuning.clipping] * (tuning.clipping != Tuning().clipping)
    tuned = ["tuned in INT8" if tuning.tuned_in_int8 else "tuned"] * tuning.fine_tuned
    return ", ".join([name, *calibration, *[f"{blocks} float"] * bool(blocks), *tuned])


class Attempt(Record):
    """One graph of the search. Its accuracies are on training images that were set aside, under a short attack."""

    name: str
    precision: Precision
    backend: str | None = None
    tuning: Tuning
    bytes: int
    latency_ms: float | None
    """For one image. None if no machine at hand has the target."""
    speedup: float
    """Over `fp32`: the geometric mean for one image and for a batch. With no latency, it only orders the search."""
    outcome: Literal["kept", "rejected", "slower", "too large", "not needed"]
    images: int = 0
    """How many it was screened on: fewer than all, if it had plainly failed by then."""
    accuracies: dict[CheckName, float] = Field(default_factory=dict)
    drops: dict[CheckName, Drop] = Field(default_factory=dict)
    collapse: str | None = None
    """The loss in one class or corruption for which it was rejected."""

    @property
    def label(self) -> str:
        return label(self.name, self.tuning)

    @property
    def worst_drop(self) -> float:
        return max((drop.mean for drop in self.drops.values()), default=0)

    @property
    def in_words(self) -> str:
        """The outcome of its screen."""
        worst = max(self.drops, key=lambda check: self.drops[check].mean, default="")
        cause = f"with a drop of {100 * self.worst_drop:.1f} points on the {worst} check"
        cause = f"as {self.collapse}" if self.collapse else cause
        speed = f"{self.speedup:.1f} times as fast as fp32, " * bool(self.latency_ms)
        return f"{self.label}: {speed}{self.outcome}, {cause}."


class SearchResult(Record):
    images: int
    reference: dict[CheckName, float]
    attempts: tuple[Attempt, ...]
    """`fp32` first."""
    winner: Attempt


class ShipResult(Record):
    format_version: Literal[1] = 1
    verdict: Verdict
    """That of `variant`."""
    variant: str
    simulated: bool
    """Whether the CPU stood in for the target, so that nothing was audited."""
    on_device: bool = False
    kept: tuple[str, ...] = ()
    """The bundle's variants besides `reference` and `fp32`."""
    bundle: Path
    report: Path
    terms: Terms
    search: SearchResult
    audit: AuditResult | None
    turned_down: AuditResult | None
    """The audit that stopped the search's winner from being shipped."""
    commands: tuple[str, ...]
    """Those that finish the audit on the device."""
    notes: tuple[str, ...]
    too_slow: bool = False
    """Whether `variant` takes longer than the `max_latency` that was asked for."""
    ruled_out: bool = False
    """Whether `variant` is larger than the `max_size`, or has none of the `precisions`, that were asked for."""
