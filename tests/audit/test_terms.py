"""A bundle has terms, and only verdicts on them decide what it serves."""

import json
import shutil

import hues
import numpy as np
import pytest
from PIL import Image

from edgeproof.audit import ALL_CHECKS, audit, sampling
from edgeproof.audit import run as auditing
from edgeproof.audit.attacks import budget
from edgeproof.datasets import SAMPLE
from edgeproof.export import export, ship
from edgeproof.runtime import Bundle, load
from edgeproof.runtime.engines import CpuEngine, Engine
from edgeproof.runtime.records import read_records
from edgeproof.runtime.terms import DataSummary

OWN = {"data": SAMPLE, "variants": ["int8-cpu"], "checks": ["clean"], "max_drop": 5, "samples": 300}


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(Engine, "latency_ms", lambda self, images, path=None: 1.0)


@pytest.fixture
def bundle(copy_bundle):
    return copy_bundle("dcc-ecnn")


@pytest.fixture
def faulty_int8(monkeypatch):
    """From when it is called, INT8 graphs answer one class on everything but the probes."""

    def start():
        real = CpuEngine.__init__

        def opened(self, model, **options):
            real(self, model, **options)
            if b"QuantizeLinear" in model:
                self.run = lambda x, path=None: Engine.run(self, x, path) + (len(x) != 4) * 99 * np.eye(self.classes)[1]

        monkeypatch.setattr(CpuEngine, "__init__", opened)

    return start


def told(bundle, **options):
    """The result, and all that was said before the first image was measured."""
    said, before = [], []
    result = audit(
        bundle, remark=said.append, progress=lambda task, *_: task == "auditing" and before.append([*said]), **options
    )
    return result, " ".join(before[0])


def kept(bundle):
    return {file.name: file.read_bytes() for file in bundle.glob("audits/*")}


def unlabelled_noise(folder):
    folder.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(200, 28, 28), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ({"max_drop": 0.1}, "allows a drop of 5 points"),
        ({"checks": ["clean", "corruption"], "samples": 9}, "leaves out the corruption check"),
        ({"effort": "full", "samples": 9}, "its effort is only standard"),
    ],
)
def test_a_looser_pass_is_reported_and_changes_nothing_until_the_user_sets_its_terms(bundle, first, cause):
    result, said = told(bundle, **OWN | first)
    assert (result.verdict, "its terms become the bundle's" in said) == ("inconclusive", True)
    before, (result, said) = kept(bundle), told(bundle, **OWN)
    assert (result.verdict, load(bundle).variant, kept(bundle)) == ("pass", "fp32", before)
    assert all(cause in text and "--set-terms" in text for text in (said, result.warnings[0]))
    assert (audit(bundle, **OWN, set_terms=True).warnings, load(bundle).variant) == ((), "int8-cpu")


def test_a_pass_at_another_eps_does_not_count_and_the_bundles_eps_is_the_default(bundle):
    options = OWN | {"checks": ["adversarial"], "max_drop": 20, "samples": 40}
    audit(bundle, **options | {"samples": 4}, eps=3 / 255)
    assert "its attack is at L-infinity eps 1/255" in audit(bundle, **options, eps=1 / 255).warnings[0]
    result = audit(bundle, **options)
    assert (result.eps, result.warnings, load(bundle).variant) == (3 / 255, (), "int8-cpu")


def test_more_images_new_images_and_stricter_terms_all_count(bundle, sample, npz):
    few, others = (npz(part.items, part.labels, f"{len(part)}.npz") for part in (sample.test[:40], sample.test[500:]))
    assert audit(bundle, **OWN | {"data": few}).verdict == "inconclusive"
    result, said = told(bundle, **OWN | {"data": others, "max_drop": 4})
    assert ("A PASS of this audit will count" in said, result.warnings, load(bundle).variant) == (True, (), "int8-cpu")
    assert [record.data.name for record in read_records(Bundle.open(bundle))] == ["40.npz", "500.npz"]


def test_fewer_images_are_no_second_chance_after_an_inconclusive_audit(bundle, monkeypatch):
    audit(bundle, **OWN)
    (file,) = bundle.glob("audits/*")
    record = json.loads(file.read_text())
    record["verdict"], record["drops"]["clean"]["upper"] = "inconclusive", 0.06
    file.write_text(json.dumps(record))
    result, said = told(bundle, **OWN | {"samples": 200})
    assert (result.verdict, "fewer images" in said, load(bundle).variant) == ("pass", True, "fp32")
    assert "fewer images" in audit(bundle, **OWN | {"samples": 200, "max_drop": 4.9}).warnings[0]
    monkeypatch.setattr(sampling, "PLANNED_SIZES", (200, 1000))
    result = audit(bundle, **OWN | {"samples": None})
    assert (result.samples, result.warnings, load(bundle).variant) == (300, (), "int8-cpu")


@pytest.mark.parametrize("kind", ["unlabelled", "labelled"])
def test_a_fail_on_unrelated_images_changes_nothing(bundle, faulty_int8, sample, npz, tmp_path, kind):
    audit(bundle, **OWN)
    before, dim = kept(bundle), npz(sample.test.items // 2, sample.test.labels)
    faulty_int8()
    result, said = told(bundle, **OWN | {"data": dim if kind == "labelled" else unlabelled_noise(tmp_path / "noise")})
    assert (result.verdict, "This audit will not count" in said, kept(bundle)) == ("fail", True, before)
    assert ("does not change what the bundle serves" in result.warnings[0], load(bundle).variant) == (True, "int8-cpu")


@pytest.mark.parametrize("changes", [{}, {"max_drop": 1}, {"max_drop": 20, "effort": "quick"}], ids=str)
def test_a_fail_that_shows_a_loss_beyond_the_bundles_terms_stands(bundle, faulty_int8, changes):
    audit(bundle, **OWN)
    faulty_int8()
    assert audit(bundle, **OWN | changes).warnings == ()
    assert (load(bundle).variant, "failed an audit on fashion-mnist-sample" in load(bundle).reason) == ("fp32", True)


def test_a_dry_run_keeps_nothing_and_sets_no_terms(cli, bundle, faulty_int8, tmp_path):
    faulty_int8()
    code, _, said = cli("audit", bundle, "--data", SAMPLE, "--checks", "clean", "--dry-run", "--out", "out")
    assert (code, "dry run" in said, kept(bundle), (tmp_path / "out/report.html").exists()) == (1, True, {}, True)
    for options in (["--dry-run", bundle], [bundle / "fp32.onnx"]):
        code, _, said = cli("audit", "--data", SAMPLE, "--set-terms", *options)
        assert (code, "--set-terms changes a bundle" in said) == (2, True)


def test_a_bundle_has_the_terms_of_its_ship_even_if_that_could_audit_nothing(npz, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    data, model = npz(*hues.images()), hues.write(tmp_path / "model.onnx")
    options = {"data": data, "checks": ["clean", "corruption"], "max_drop": 3}
    shipped = ship(model, out=tmp_path / "bundle", report=tmp_path / "report", target="tensorrt", **options)
    assert "--checks clean,corruption --max-drop 3" in shipped.commands[-1]
    assert audit(shipped.bundle, variants=["fp32"], **options).warnings == ()
    assert (
        "leaves out the corruption"
        in audit(shipped.bundle, variants=["fp32"], **options | {"checks": ["clean"]}).warnings[0]
    )


def test_the_attack_leaves_a_ships_terms_only_once_an_audit_has_shown_that_it_does_not_apply(
    npz, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(budget, "is_fragile", lambda *_: True)
    options = {"data": npz(*hues.images()), "max_drop": 20, "samples": 100}
    model, out = hues.write(tmp_path / "model.onnx"), tmp_path / "bundle"
    shipped = ship(model, out=out, report=tmp_path / "report", target="tensorrt", minutes=0.01, **options)
    unattacked = options | {"variants": [shipped.variant], "checks": ["clean", "corruption"]}
    assert "leaves out the adversarial check" in audit(out, **unattacked).warnings[0]
    assert audit(out, **unattacked | {"checks": ALL_CHECKS}).terms.unattacked == "fragile"
    assert audit(out, **unattacked).warnings == ()


def test_a_verdict_is_not_kept_in_a_bundle_that_was_replaced_meanwhile(bundle, bundles, monkeypatch):
    def replace_then_write(*arguments):
        shutil.rmtree(bundle)
        shutil.copytree(bundles["apode"], bundle)
        return real(*arguments)

    real = auditing.measurements
    monkeypatch.setattr(auditing, "measurements", replace_then_write)
    assert ("was replaced meanwhile" in audit(bundle, **OWN).warnings[0], kept(bundle)) == (True, {})


def test_a_fail_and_its_terms_outlive_an_export_of_the_same_files(checkpoints, bundle, faulty_int8, monkeypatch):
    faulty_int8()
    assert audit(bundle, **OWN).verdict == "fail"
    monkeypatch.undo()
    export(checkpoints["dcc-ecnn"], out=bundle, data=SAMPLE, targets=["cpu"], force=True)
    assert "a FAIL stands" in audit(bundle, **OWN).warnings[0]


def test_samples_of_one_kind_of_image_are_never_told_apart_and_a_large_change_always_is():
    rng = np.random.default_rng(0)

    def summary(count, accuracy):
        traits = {"accuracy": rng.random(count) < accuracy, "brightness": rng.beta(2, 5, count)}
        return DataSummary(name="", classes=2, images=count, traits={k: (x.mean(), x.std()) for k, x in traits.items()})

    sizes = rng.choice([40, 128, 512], (2000, 2)).tolist()
    assert not any(summary(a, 0.9).unlike(summary(b, 0.9)) for a, b in sizes)
    assert all(summary(128, 0.9).unlike(summary(128, 0.3)) == ["accuracy"] for _ in range(200))
