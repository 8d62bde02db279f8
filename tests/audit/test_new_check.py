"""A check is one file and one row: this one needs nothing else to be audited, screened, reported and kept."""

import sys
from types import SimpleNamespace

import hues
import pytest

from edgeproof.audit.checks.check import Check, Rows
from edgeproof.runtime import load, terms


class Mirrored(Check):
    def measure(self, job):
        return [Rows(scores=model.score(job.chunk.images.flip(3), job.chunk.labels)) for model in job.models]


@pytest.fixture(autouse=True)
def added(monkeypatch):
    monkeypatch.setitem(sys.modules, "edgeproof.audit.checks.mirror", SimpleNamespace(CHECK=Mirrored()))
    monkeypatch.setitem(terms.CHECKS, "mirror", terms.Wording("mirrored", "mirrored images"))


def test_ship_screens_and_judges_on_it(cli, npz, tmp_path):
    options = "--data", npz(*hues.images()), "--checks", "mirror", "--minutes", 0.1, "--report", "report"
    code, printed, _ = cli("ship", hues.write(tmp_path / "model.onnx"), "--out", "bundle", *options)
    assert (code, printed.count(" mirrored  "), "covers mirrored images" in load("bundle").reason) == (0, 2, True)
    assert "<th>Mirrored images</th>" in (tmp_path / "report/report.html").read_text()
    assert "| Mirrored |" in (tmp_path / "report/summary.md").read_text()
