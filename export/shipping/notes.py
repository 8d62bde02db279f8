"""What `ship` tells the user about how it came to its variant, and what is left to do."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...audit import AuditResult, Options
from ...runtime.manifest import FP32, REFERENCE
from .result import SearchResult

TURNED_DOWN_FOLDER = "turned-down"


def audit_command(bundle: Path, data: str | os.PathLike[str], backend: str, options: Options) -> str:
    """Give the command that times and audits a bundle's variants on its device."""
    return options.terms.as_command(bundle, data, f"--samples {options.samples} --backend {backend}")


def outcome_notes(
    search: SearchResult, shipped: str, final: AuditResult | None, turned_down: AuditResult | None, place: str
) -> Iterator[str]:
    winner = search.winner.name
    if slower := [a.label for a in search.attempts if a.outcome == "slower" and a.precision != "fp32"]:
        yield f"slower than {FP32} {place} for one image, or no faster: {', '.join(slower)}"
    if winner == FP32 and (rejected := [a for a in search.attempts if a.outcome == "rejected" and a.name != FP32]):
        least = min(attempt.worst_drop for attempt in rejected)
        yield (
            f"the search rejected every faster variant that it tried, so none was audited; the best of them lost about "
            f"{100 * least:.1f} points, and a larger --max-drop or more --samples may let one through"
        )
    if turned_down and shipped != (name := turned_down.candidates[0].name):
        slow = [f"it is slower than {FP32}"] * bool(turned_down.slower_than_fp32)
        reasons = [*turned_down.candidates[0].reasons, *turned_down.warnings, *slow]
        yield f"the search kept {name}, but the audit turned it down: {'; '.join(reasons)}"
        robust = turned_down.reference.robust
        found = "" if robust is None else f", where the reference keeps {robust:.1%} under attack"
        yield f"that audit's report and evidence are in {TURNED_DOWN_FOLDER}/ beside the report{found}"
    if shipped == REFERENCE:
        yield f"{FP32} failed an audit, so the bundle serves {REFERENCE}"
    if final and final.terms.effort == "quick" and shipped not in (FP32, REFERENCE):
        yield "a quick audit does not make a variant the default one: name it with --variant, or audit it again"
