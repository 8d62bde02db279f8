import os
import sys
from types import SimpleNamespace

import pytest

from edgeproof.cli import spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")


@pytest.mark.parametrize(
    ("given", "busy_core", "expected"), [(None, 1, "0"), (None, 2, "2000"), (None, None, "2000"), ("7", 1, "7")]
)
def test_threads_do_not_spin_beside_a_job_on_the_same_cores(monkeypatch, tmp_path, given, busy_core, expected):
    def counters(ticks):
        rows = (f"cpu{n} {50 + ticks * (n == busy_core)} 0 9 {70 + ticks * (n != busy_core)} 0\n" for n in range(3))
        (tmp_path / "stat").write_text(f"cpu  {150 + ticks} 0 27 0 0\n{''.join(rows)}intr 1 2 3\n")

    counters(0)
    monkeypatch.setattr(spinning, "_STAT", tmp_path / "stat")
    monkeypatch.setattr(spinning, "sys", SimpleNamespace(modules={}))
    monkeypatch.setattr(
        spinning, "time", SimpleNamespace(sleep=lambda s: counters(round(s * os.sysconf("SC_CLK_TCK"))))
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr(os, "environ", {"GOMP_SPINCOUNT": given} if given else {})
    spinning.limit_spinning()
    assert os.environ["GOMP_SPINCOUNT"] == expected
