"""A second `ship`: beside the first, or after it was interrupted."""

import os
from pathlib import Path

import hues
import numpy as np
import pytest
from PIL import Image

from edgeproof.audit.run import Audit
from edgeproof.export import export, ship
from edgeproof.runtime import Bundle, InputError

PIXELS, LABELS = hues.images(400)


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"{number}.png")
    write_table()
    hues.write("a.onnx"), hues.write("b.onnx", 20 * np.eye(3))
    return {"data": "data.csv", "checks": ["clean"], "max_drop": 5, "minutes": 0.1, "out": "bundle", "report": "report"}


def write_table(rows=390, labels=LABELS):
    lines = (f"{n}.png,{labels[n]},{'train' if n < 150 else 'test'}\n" for n in range(rows))
    Path("data.csv").write_text("file,label,split\n" + "".join(lines))


def during_the_audit(monkeypatch, action):
    def run(self):
        monkeypatch.setattr(Audit, "run", real)
        action()
        return real(self)

    real = Audit.run
    monkeypatch.setattr(Audit, "run", run)


def interrupted(monkeypatch, model, options):
    def interrupt():
        raise KeyboardInterrupt

    during_the_audit(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        ship(model, **options)


@pytest.mark.parametrize("second", [{"report": "other"}, {"out": "other"}, None], ids=["bundle", "report", "export"])
def test_a_second_command_into_the_same_folder_is_refused(options, monkeypatch, tmp_path, second):
    def beside():
        with pytest.raises(InputError, match="another command is writing to"):
            ship("b.onnx", **options | second, force=True) if second else export("b.onnx", out="bundle", force=True)

    during_the_audit(monkeypatch, beside)
    assert (ship("a.onnx", **options).verdict, Bundle.open("bundle").manifest.provenance.model) == ("pass", "a.onnx")
    assert not (tmp_path / "other").exists()
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("report/.*")]


def test_it_is_refused_under_torchrun(cli, options, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "any")
    code, _, error = cli("ship", "a.onnx", "--data", "data.csv", "--out", "bundle")
    assert (code, "without torchrun" in error) == (2, True)


def test_a_leftover_journal_does_not_let_a_report_be_replaced_and_is_not_lost(options, monkeypatch, tmp_path):
    interrupted(monkeypatch, "a.onnx", options)
    with pytest.raises(InputError, match="another run's report"):
        ship("b.onnx", **options | {"out": "b"})
    ship("b.onnx", **options | {"out": "b"}, force=True)
    theirs, said = (tmp_path / "report/ship.json").read_bytes(), []
    with pytest.raises(InputError, match="another run's report"):
        ship("a.onnx", **options)
    assert (tmp_path / "report/ship.json").read_bytes() == theirs
    ship("a.onnx", **options, force=True, remark=said.append)
    assert "Resuming the search that was interrupted." in said


def another_image():
    Image.fromarray(PIXELS[3][::-1]).save("3.png")
    os.utime("3.png", (1, 1))


@pytest.mark.parametrize(
    ("change", "resumes"),
    [
        (write_table, True),
        (lambda: write_table(rows=400), False),
        (lambda: write_table(labels=np.where(np.arange(400) == 7, 0, LABELS)), False),
        (another_image, False),
    ],
    ids=["nothing", "more test images", "a label", "an image"],
)
def test_a_search_is_resumed_only_on_the_same_data(options, monkeypatch, tmp_path, change, resumes):
    interrupted(monkeypatch, "a.onnx", options)
    change()
    ship("a.onnx", **options, force=not resumes, remark=(said := []).append)
    assert ("Resuming the search that was interrupted." in said) == resumes
    assert not list(tmp_path.glob("report/unfinished*"))
