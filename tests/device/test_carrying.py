"""A PASS counts on another engine only if that computes the same function."""

import json
import shutil

import numpy as np
import pytest

from edgeproof.audit import audit
from edgeproof.datasets import SAMPLE
from edgeproof.export import export
from edgeproof.runtime import Bundle, load, sameness
from edgeproof.runtime.engines import CpuEngine, Engine, cpu
from edgeproof.runtime.records import read_records
from edgeproof.runtime.sameness import Differences
from edgeproof.runtime.verify import verify

OPTIONS = {"data": SAMPLE, "eps": 0.02, "samples": 50, "max_drop": 20, "checks": ["clean", "adversarial"]}
RUN = CpuEngine.run


def steady_clock(patch):
    patch.setattr(Engine, "latency_ms", lambda self, images, path=None: 1.0)


@pytest.fixture(scope="module")
def passed(bundles, tmp_path_factory):
    bundle = shutil.copytree(bundles["dcc-ecnn"], (folder := tmp_path_factory.mktemp("passed")) / "bundle")
    with pytest.MonkeyPatch.context() as patch:
        steady_clock(patch)
        assert audit(bundle, **OPTIONS, variants=["int8-cpu"], out=folder).verdict == "pass"
    return folder


@pytest.fixture
def moved(passed, tmp_path, monkeypatch):
    """The bundle on another processor."""
    monkeypatch.setattr(cpu, "processor_name", lambda: "a device")
    steady_clock(monkeypatch)
    return shutil.copytree(passed / "bundle", tmp_path / "bundle")


def with_error(monkeypatch, error):
    """`error` takes the images and their logits, and gives what to add."""

    def run(self, images, path=None):
        logits = RUN(self, images, path)
        return (logits + error(images, logits)).astype(np.float32)

    monkeypatch.setattr(CpuEngine, "run", run)


def hashed(images):
    """A number from 0 to 1, which the least change to an image draws anew."""
    return (images.reshape(len(images), -1).view(np.uint32).sum(axis=1, dtype=np.uint64) % 1009 / 1009)[:, None]


@pytest.mark.parametrize(
    "error",
    [
        lambda images, logits: 0,
        lambda images, logits: 2e-6 * logits * hashed(images),
        lambda images, logits: 0.003 * logits * (hashed(images) < 0.02),
    ],
    ids=["none", "round-off", "ties"],
)
def test_the_pass_carries_to_the_same_function(passed, moved, cli, monkeypatch, error):
    with_error(monkeypatch, error)
    monkeypatch.setattr(sameness, "_FEWEST_WITH_TIES", OPTIONS["samples"])
    assert (load(moved).variant, "edgeproof verify" in load(moved).reason) == ("fp32", True)
    for _ in range(2):
        code, out, _ = cli("verify", moved, "--evidence", passed / "evidence.npz")
        assert (code, "its PASS counts on this one" in out, "--on" in out) == (0, True, False)
    assert (load(moved).variant, "computes the same" in load(moved).reason) == ("int8-cpu", True)
    assert sorted(str(r.carried_from and r.engine.processor) for r in read_records(Bundle.open(moved))) == [
        "None", "a device",
    ]  # fmt: skip


def is_an_example(images):
    return (np.abs(255 * images - np.rint(255 * images)).max(axis=(1, 2, 3)) > 0.01)[:, None]


@pytest.mark.parametrize(
    "error",
    [
        lambda images, logits: 0.001 * logits * hashed(images),
        lambda images, logits: 0.003 * logits * (images.mean(axis=(1, 2, 3)) > 0.55)[:, None],
        lambda images, logits: 0.003 * logits * is_an_example(images),
        lambda images, logits: 0.003 * logits * (len(images) == 1),
        lambda images, logits: 0.15 * logits * (hashed(images) < 0.02),
    ],
    ids=["narrower floats", "saturation on a few bright images", "only on examples", "only alone", "rare and large"],
)
def test_the_pass_never_carries_to_other_arithmetic_though_no_answer_changes(passed, moved, cli, monkeypatch, error):
    with_error(monkeypatch, error)
    monkeypatch.setattr(sameness, "_FEWEST_WITH_TIES", OPTIONS["samples"])
    code, out, _ = cli("verify", moved, "--evidence", passed / "evidence.npz")
    assert (code, "does not carry over" in out, load(moved).variant) == (0, True, "fp32")
    assert out.splitlines()[-2].startswith(f"  edgeproof audit {moved} --data DATA --eps 0.02")
    assert out.splitlines()[-2].endswith("--on 'ssh DEVICE'")


def test_an_engine_that_was_rebuilt_under_the_same_name_loses_its_pass_until_an_audit(passed, tmp_path, monkeypatch):
    bundle = shutil.copytree(passed / "bundle", tmp_path / "bundle")
    steady_clock(monkeypatch)
    assert verify(bundle, evidence=passed / "evidence.npz").variants[1].carried
    with_error(monkeypatch, lambda images, logits: 0.001 * logits)
    assert "no longer holds" in verify(bundle, evidence=passed / "evidence.npz").notes[-1]
    assert (load(bundle).variant, "engine has changed" in load(bundle).reason) == ("fp32", True)
    audit(bundle, **OPTIONS | {"checks": ["clean"]}, variants=["int8-cpu"], set_terms=True)
    assert load(bundle).variant == "int8-cpu"


def test_a_device_that_holds_only_the_variant_can_carry_its_pass(passed, moved):
    for name in ("reference.onnx", "fp32.onnx", "fingerprints.bin"):
        (moved / name).unlink()
    assert [row.carried for row in verify(moved, evidence=passed / "evidence.npz").variants] == [True]
    assert load(moved).variant == "int8-cpu"


def test_ties_that_change_answers_must_fit_under_the_limit():
    theirs = np.tile(np.float32([1, 0.999, -1]), (200, 1, 3, 1))
    ours = theirs.copy()
    ours[:2, 0, 0, 1] = 1.001
    found = Differences.between([(theirs, ours)], multi_label=False)
    assert (found.objection(0.011), "past the limit" in found.objection(0.009)) == (None, True)
    assert "too few" in Differences.between([(theirs[:100], ours[:100])], multi_label=False).objection(1)
    ours[0, 0, 0, 0] = np.nan
    assert Differences.between([(theirs, ours)], multi_label=False).objection(1)


@pytest.mark.parametrize(("change", "note"), [({"verdict": "inconclusive"}, ""), ({"samples": 51}, "not the evidence")])
def test_only_a_pass_that_the_bundle_holds_from_this_very_audit_carries(passed, moved, change, note):
    (file,) = moved.glob("audits/*")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    result = verify(moved, evidence=passed / "evidence.npz", variants=["int8-cpu"])
    assert (result.variants[0].carried, note in "".join(result.notes), load(moved).variant) == (False, True, "fp32")


def test_a_fail_that_stands_is_not_undone_by_a_carried_pass(passed, moved):
    (file,) = moved.glob("audits/*")
    file.with_name("int8-cpu-failed.json").write_text(json.dumps(json.loads(file.read_text()) | {"verdict": "fail"}))
    assert not verify(moved, evidence=passed / "evidence.npz", variants=["int8-cpu"]).variants[0].carried
    assert load(moved).variant == "fp32"


def test_the_pass_of_a_variant_with_random_paths_carries_too(checkpoints, tmp_path, monkeypatch):
    steady_clock(monkeypatch)
    bundle = export(checkpoints["apode"], out=tmp_path / "b", paths="random", steps=3, precisions=["fp32"]).bundle
    audit(bundle, data=SAMPLE, checks=["clean"], samples=100, max_drop=20, variants=["fp32-s3"], out=tmp_path)
    monkeypatch.setattr(cpu, "processor_name", lambda: "a device")
    assert verify(bundle, evidence=tmp_path / "evidence.npz", variants=["fp32-s3"]).variants[0].carried
    assert load(bundle).variant == "fp32-s3"
