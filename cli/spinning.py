"""How long torch's idle threads spin before they sleep. It must be set before torch is imported."""

import os
import sys
import time
from pathlib import Path

_ALONE, _SHARED = 2000, 0
"""Spinning saves a wake-up for each small operator. On a shared core it holds up the very thread that it waits for."""
_SECONDS = 0.1
_BUSY_CORES = 0.7
_STAT = Path("/proc/stat")


def limit_spinning() -> None:
    if "GOMP_SPINCOUNT" not in os.environ and "torch" not in sys.modules and _STAT.exists():
        before, _, after = _busy_ticks(), time.sleep(_SECONDS), _busy_ticks()
        shared = after - before > _BUSY_CORES * _SECONDS * os.sysconf("SC_CLK_TCK")
        os.environ["GOMP_SPINCOUNT"] = str(_SHARED if shared else _ALONE)


def _busy_ticks() -> int:
    """The time that this process's cores have spent in programs and in the kernel."""
    own = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = map(str.split, _STAT.read_text().splitlines())
    return sum(int(ticks) for row in rows if row and row[0] in own for ticks in row[1:4])
