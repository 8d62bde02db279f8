"""The one way to time engines, which `bench`, `export`, `ship` and the audit share."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .engines import Engine
from .paths import Paths
from .progress import Progress, silent
from .schema import InputShape

__all__ = ["Times", "time_engines"]

_TURNS = 9
_BRIEF_SECONDS, _BRIEF_CALLS = 0.09, 50
_LONGER = 5


@dataclass(frozen=True)
class Times:
    turns: Sequence[Sequence[float]]
    """The milliseconds of each call, by turn."""

    @property
    def median_ms(self) -> float:
        return statistics.median(map(statistics.median, self.turns))

    def speedup_over(self, other: "Times") -> float:
        """Compare the two turn by turn, so that a burst of load which slows both cancels out."""
        pairs = zip(other.turns, self.turns, strict=True)
        return statistics.median(statistics.median(theirs) / statistics.median(ours) for theirs, ours in pairs)


def time_engines(
    cases: Sequence[tuple[Engine, Paths | None, int]],
    shape: InputShape,
    *,
    seconds: float | None = None,
    reported: bool = False,
    progress: Progress = silent,
) -> list[Times]:
    """Time each engine, with its paths and at its batch size, for `seconds` or else briefly.

    A latency that is `reported` for a bundle gets longer turns, in which its caches warm up as they do in service.
    The cases take turns, so that a machine that warms up or gets busy slows them all alike.
    """
    turns = [list[list[float]]() for _ in cases]
    longer = _LONGER if reported else 1
    length = {
        "seconds": (seconds or longer * _BRIEF_SECONDS) / _TURNS,
        "most": None if seconds else longer * _BRIEF_CALLS,
    }
    for turn in range(_TURNS):
        progress("timing", turn, _TURNS)
        for (engine, paths, size), own in zip(cases, turns, strict=True):
            calls = engine.time_turn(shape, paths, size=size, number=turn, **length)
            own.append(calls[1:] or calls)  # A turn's first call finds the caches cold.
    return list(map(Times, turns))
