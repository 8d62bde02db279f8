"""Checking an audit's options before any work is done."""

from collections.abc import Sequence
from typing import get_args

from ..runtime.errors import InputError
from ..runtime.verdict import Check, Effort, Terms

ALL_CHECKS: tuple[Check, ...] = get_args(Check)


def check_terms(eps: float | None, effort: Effort, checks: Sequence[Check], max_drop: float) -> Terms:
    """`max_drop` is in points. The terms have no eps yet if none was given."""
    if eps is not None and not 0 <= eps < 1:
        hint = f"; did you mean {eps:g}/255?" if 1 <= eps < 255 else ""
        raise InputError(f"eps is a share of the pixel range, from 0 to below 1, and is {eps:g}{hint}")
    if effort != "quick":
        raise InputError(f"this edgeproof has no effort {effort!r}; it has: quick")
    if not checks or not set(checks) <= set(ALL_CHECKS):
        raise InputError(f"the checks must be some of {','.join(ALL_CHECKS)}, not {','.join(checks)!r}")
    if not 0 < max_drop <= 20:
        raise InputError(f"the allowed drop is in points of accuracy, above 0 and up to 20, and is {max_drop:g}")
    return Terms(
        eps=eps if "adversarial" in checks else None,
        norm="linf",
        effort=effort,
        checks=tuple(check for check in ALL_CHECKS if check in checks),
        max_drop=max_drop / 100,
    )
