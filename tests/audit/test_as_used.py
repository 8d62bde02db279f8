"""A verdict is about each model as it is fed, on the engine that serves it."""

import json
import shutil

import hues
import numpy as np
import pytest
import torch
from as_run import BF16
from toys import FAINT, SHAPE, STRONG, make_data, reader, results, run, subject

from edgeproof.audit import audit, check_options
from edgeproof.audit.attacks import budget
from edgeproof.audit.models.model import ModelUnderTest
from edgeproof.audit.sampling import Sampler
from edgeproof.audit.verdict.doubts import about_the_gain
from edgeproof.datasets import SAMPLE, Classes, Fingerprints
from edgeproof.export import export
from edgeproof.graph import ModelFile, OnnxFile, from_bytes, original, to_bytes
from edgeproof.graph.pytorch.published import Published
from edgeproof.runtime import Bundle, InputError
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.records import read_records

MEAN = (0.4, 0.0, 0.0)


@pytest.fixture
def data(npz):
    return npz(*hues.images())


@pytest.fixture
def needs_its_mean(tmp_path):
    """Right only if `MEAN` is taken off its input."""
    return hues.write(tmp_path / "theirs.onnx", bias=10 * np.array(MEAN))


@pytest.fixture
def published(monkeypatch):
    """`timm:NUMBER` has the same weights as `needs_its_mean`, and says that its red mean is that number."""

    def load(name):
        module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
        module[2].weight.data, module[2].bias.data = 10 * torch.eye(3), 10 * torch.tensor(MEAN)
        mean = np.array([float(name), 0, 0])
        return Published(
            name, module, None, 3, lambda x: np.moveaxis(np.divide(x.resize((8, 8)), 255) - mean, 2, 0), [], None
        )

    monkeypatch.setitem(original._LIBRARIES, "timm", load)


def test_the_same_weights_with_another_mean_are_another_model(published, data):
    result = audit("timm:-0.4", reference="timm:0.4", data=data, checks=["clean"])
    (candidate,) = result.candidates
    assert (candidate.sha256, result.reference.clean) == (result.reference.sha256, 1)
    assert (result.verdict, candidate.unchanged, candidate.clean) == ("fail", False, pytest.approx(1 / 3, abs=0.01))
    assert audit("timm:0.40", reference="timm:0.4", data=data, checks=["clean"]).candidates[0].unchanged


@pytest.mark.parametrize("version", [1, 2])
def test_a_bundles_file_is_fed_as_it_says_and_the_options_describe_the_other(needs_its_mean, data, tmp_path, version):
    ours = export(needs_its_mean, out=tmp_path / "bundle", precisions=["fp32"], mean=MEAN).bundle / "fp32.onnx"
    if version == 1:
        (model := from_bytes(ours.read_bytes())).metadata_props.clear()
        ours.write_bytes(to_bytes(model))
    else:
        ours = shutil.copy(ours, tmp_path / "elsewhere.onnx")
    worse = hues.write(tmp_path / "worse.onnx", bias=(4, 0, 4.5))
    result = audit(worse, reference=ours, data=data, mean=MEAN, checks=["clean"])
    assert (result.reference.clean, result.verdict) == (1, "fail")
    assert any("says how it is fed" in note and "--mean" in note for note in result.notes)
    assert audit(ours, reference=needs_its_mean, data=data, mean=MEAN, checks=["clean"]).candidates[0].clean == 1


def test_a_bundles_file_is_not_normalised_twice_when_it_is_exported_again(needs_its_mean, data, tmp_path):
    first = export(needs_its_mean, out=tmp_path / "first", precisions=["fp32"], mean=MEAN).bundle
    second = export(first / "fp32.onnx", out=tmp_path / "second", precisions=["fp32"], mean=MEAN).bundle
    assert audit(second, data=data, checks=["clean"]).reference.clean == 1


def test_a_published_reference_keeps_its_own_mean_beside_a_file_that_has_another(published, needs_its_mean, data):
    alike = audit(needs_its_mean, reference="timm:0.4", data=data, checks=["clean"])
    other = audit(needs_its_mean, reference="timm:0.4", data=data, checks=["clean"], mean=0)
    assert (alike.verdict, other.verdict, other.reference.clean) == ("pass", "fail", 1)


def test_a_gain_over_a_reference_that_is_fed_in_another_way_withholds_the_pass(needs_its_mean, data, tmp_path):
    """The user forgot the mean, which the bundle's file has inside."""
    ours = export(needs_its_mean, out=tmp_path / "bundle", precisions=["fp32"], mean=MEAN).bundle / "fp32.onnx"
    result = audit(ours, reference=needs_its_mean, data=data, checks=["clean"])
    assert (result.verdict, "check the reference's preprocessing" in result.candidates[0].reasons[0]) == (
        "inconclusive",
        True,
    )


def test_a_reference_that_is_clearly_better_without_the_options_is_refused(needs_its_mean, data, tmp_path):
    """It needs none, and does not say so."""
    with pytest.raises(InputError, match=r"plain\.onnx is right on .* and on 100% without --mean"):
        audit(needs_its_mean, reference=hues.write(tmp_path / "plain.onnx"), data=data, mean=MEAN, checks=["clean"])


def test_every_variant_that_runs_here_is_audited_on_its_own_engine(copy_bundle, monkeypatch):
    monkeypatch.delenv("EDGEPROOF_BACKEND")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = audit(bundle := copy_bundle("dcc-ecnn"), data=SAMPLE, checks=["clean"], samples=100)
    engines = {"fp32": "cpu", "int8-cpu": "cpu"} | dict.fromkeys([*BF16, "int8-openvino"], "openvino")
    assert {row.name: row.engine.backend for row in result.candidates} == engines
    assert {record.variant: record.engine.backend for record in read_records(Bundle.open(bundle))} == engines
    assert all(row.fp32_latency_ms for row in result.candidates)
    assert {row.reason for row in result.not_audited} == {"it needs the tensorrt backend"}
    named = audit(bundle, data=SAMPLE, checks=["clean"], samples=100, backend="cpu")
    assert {row.name: row.reason for row in named.not_audited}["int8-openvino"] == "this audit was on another backend"


def test_a_float_only_bundle_leads_with_its_accuracy_and_says_that_nothing_was_changed(cli, npz, tmp_path):
    pixels, labels = hues.images()
    labels[:180] = (labels[:180] + 1 + np.arange(180) // 90) % 3
    export(hues.write(tmp_path / "model.onnx"), out="bundle", precisions=["fp32"])
    code, printed, _ = cli("audit", "bundle", "--data", npz(pixels, labels), "--samples", 600, "--out", "out")
    page, summary = ((tmp_path / "out" / name).read_text() for name in ("report.html", "summary.md"))
    assert (code, printed.startswith("The accuracy is 70.0% on clean images")) == (0, True)
    assert "<h1>70.0% accuracy: nothing was changed</h1>" in page
    assert not any(words in page + summary for words in ("no meaningful loss", 'class="pass"', "**PASS**"))
    assert json.loads((tmp_path / "out/audit.json").read_text())["candidates"][0]["unchanged"]


def barely_robust(share, count):
    """A model that reads the faint pixel withstands the smallest attack on exactly this share of the images."""
    data = make_data(count)
    robust = np.random.default_rng(count).permutation(count) < round(share * count)
    data.items[:, 0, FAINT, 0] = 127 + data.labels + robust * (2 * data.labels - 1) * 20
    return data


def test_a_reference_with_just_enough_to_lose_is_almost_never_called_fragile():
    data, model = barely_robust(0.11, 2000), subject(reader(FAINT))
    called = [
        budget.is_fragile(model, Sampler(data, SHAPE, Fingerprints(), seed), check_options()) for seed in range(40)
    ]
    assert sum(called) <= 1
    assert budget.is_fragile(model, Sampler(barely_robust(0.04, 2000), SHAPE, Fingerprints(), 0), check_options())


def test_a_doubt_whether_there_is_anything_to_lose_withholds_the_pass():
    result = run(subject(reader(FAINT)), subject(reader(FAINT)), data=barely_robust(0.09, 400), eps=None)
    assert (result.verdict, result.terms.unattacked, result.reference.robust) == ("inconclusive", None, 0.09)


@pytest.mark.parametrize(("theirs", "doubted"), [("fp32", True), ("fp16", True), ("int8", False)])
def test_coarser_rounding_cannot_add_robustness_to_a_reference_that_rounds_too(theirs, doubted):
    reference = ModelUnderTest("reference", theirs, None, None)
    candidate = ModelUnderTest("candidate", "int8", None, None, made_from_reference=True)
    found = {reference: results(1.0 * (np.arange(500) < 250)), candidate: results(1.0 * (np.arange(500) < 300))}
    assert any(about_the_gain(reference, candidate, found)) == doubted


def test_a_file_need_not_be_onnx(tmp_path):
    class Table(CpuEngine):
        """Its format is the position of the pixel to read."""

        formats = ("table",)

        def __init__(self, model, **options):
            super().__init__(reader(int(model)))

    graph = OnnxFile(tmp_path, reader(STRONG), from_bytes(reader(STRONG)))
    file = ModelFile("table", str(STRONG).encode(), "fp32", SHAPE, Classes(("a", "b")), format="table", onnx=graph)
    assert run(subject(reader(STRONG)), ModelUnderTest.of(file, file.open(Table)), effort="quick").verdict == "pass"
    with pytest.raises(InputError, match="a table file, which the cpu backend does not read"):
        file.open(CpuEngine)
