"""The audits that decide what is shipped."""

from functools import partial
from pathlib import Path

from ...audit import AUDIT_FILES, AuditResult
from ...runtime.manifest import FP32
from .choosing import Chosen

TURNED_DOWN_FOLDER = "turned-down"


def audit_ladder(run: partial[AuditResult], chosen: Chosen, folder: Path) -> tuple[AuditResult, AuditResult | None]:
    """The audit of what is to be shipped, and that of the variant which was turned down. `folder` gets their files.

    It stops at the first variant that does not pass. With the order fixed beforehand, a false PASS is then no likelier
    than in a single audit, while going on to a runner-up would find a pass by chance.
    """
    passed, turned_down, scratch = None, None, chosen.journal.folder
    for rung in chosen.ladder:
        found = run(variants=[rung.name], backend=rung.backend, out=scratch / rung.name)
        if found.verdict != "pass" or found.slower_than_fp32 or found.warnings:
            _move_report(scratch / rung.name, folder / TURNED_DOWN_FOLDER)
            run.keywords["remark"](f"The audit turned {rung.name} down.")
            turned_down = found
            break
        _move_report(scratch / rung.name, folder)
        passed = found
    checks = [check for check in run.keywords["checks"] if not (chosen.fp32_needs_no_attack and check == "adversarial")]
    return passed or run(variants=[FP32], checks=checks, out=folder), turned_down


def _move_report(source: Path, destination: Path) -> None:
    destination.mkdir(exist_ok=True)
    for name in AUDIT_FILES:
        (source / name).replace(destination / name)
