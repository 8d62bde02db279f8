"""What becomes of a verdict: in the bundle, and in the folder that the audit writes."""

import errno
import json
import threading

import pytest

from edgeproof.audit import audit
from edgeproof.audit.attacks.suite import AttackSuite
from edgeproof.datasets import SAMPLE
from edgeproof.export import export
from edgeproof.runtime import Bundle, InputError, load
from edgeproof.runtime.atomic import exclusive
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.records import read_records, write_record
from edgeproof.runtime.verdict import Drop

CHEAP = {"data": SAMPLE, "variants": ["int8-cpu"], "checks": ["clean"], "samples": 200, "max_drop": 5}


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(CpuEngine, "latency_ms", lambda self, images, path=None: 1.0)


def outputs(folder):
    return [(folder / name).read_text() for name in ("summary.md", "report.html", "audit.json")]


def test_a_pass_on_chosen_checks_is_served_and_says_what_it_covers_everywhere(cli, copy_bundle, tmp_path):
    bundle, covers = copy_bundle("dcc-ecnn"), "clean images, but not corrupted images or attacks"
    options = "--variant", "int8-cpu", "--checks", "clean", "--samples", 200, "--max-drop", 5, "--out", "out"
    code, printed, _ = cli("audit", bundle, "--data", SAMPLE, *options)
    assert (code, load(bundle).variant) == (0, "int8-cpu")
    assert all(covers in text for text in [" ".join(printed.split()), load(bundle).reason, *outputs(tmp_path / "out")])


@pytest.mark.parametrize("change", ["classes", "resize"])
def test_a_pass_is_void_once_the_manifest_changes_its_meaning(copy_bundle, change):
    bundle = copy_bundle("dcc-ecnn")
    audit(bundle, **CHEAP)
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["classes"].reverse() if change == "classes" else manifest["input"].update(resize=64)
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert (load(bundle).variant, "is void" in load(bundle).reason) == ("fp32", True)


def test_a_weaker_audit_shows_the_earlier_fail_and_does_not_lift_it(copy_bundle, tmp_path):
    bundle = Bundle.open(copy_bundle("dcc-ecnn"))
    audit(bundle.folder, **CHEAP)
    (passed,) = read_records(bundle)
    terms = passed.terms.model_copy(update={"eps": 12 / 255, "checks": ("adversarial",)})
    write_record(bundle, passed.model_copy(update={"verdict": "fail", "terms": terms, "sets_terms": True}))
    assert audit(bundle.folder, out=tmp_path / "out", **CHEAP).verdict == "pass"
    assert load(bundle.folder).variant == "fp32"
    assert all(
        "12/255" in text and "a FAIL stands" in text
        for text in [load(bundle.folder).reason, *outputs(tmp_path / "out")]
    )


def test_a_fail_that_cannot_be_kept_is_in_every_output(cli, copy_bundle, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("edgeproof.runtime.records.write_record", full)
    monkeypatch.setattr("edgeproof.audit.verdict.compare.drop_between", lambda *_: Drop(mean=0.5, lower=0.4, upper=0.6))
    command = "audit", copy_bundle("dcc-ecnn"), "--data", SAMPLE, "--checks", "clean", "--variant", "int8-cpu"
    code, printed, _ = cli(*command, "--out", "out")
    warning = "the FAIL of int8-cpu could not be kept"
    assert (code, all(warning in text for text in [printed, *outputs(tmp_path / "out")])) == (1, True)
    monkeypatch.setattr("edgeproof.audit.report.outputs.write_evidence", full)
    code, _, error = cli(*command, "--out", "other")
    assert (code, warning in error) == (2, True)


def test_a_bundle_with_only_a_copy_of_the_reference_to_audit_is_inconclusive_and_not_attacked(
    checkpoints, tmp_path, monkeypatch
):
    monkeypatch.setattr(AttackSuite, "__init__", None)
    bundle = export(checkpoints["dcc-ecnn"], out=tmp_path / "named.onnx", targets=["tensorrt"]).bundle
    result = audit(bundle, data=SAMPLE, samples=200, eps=0.01)
    assert (result.verdict, "(fp16-tensorrt) does not run here" in result.candidates[0].reasons[0]) == (
        "inconclusive",
        True,
    )
    asked = audit(bundle, data=SAMPLE, samples=200, variants=["fp32"])
    assert (asked.verdict, "byte for byte" in asked.covers) == ("pass", True)


@pytest.mark.parametrize("name", ["summary.md", "report.html", "audit.json", "evidence.npz"])
def test_only_an_audits_own_files_are_replaced_without_force(copy_bundle, tmp_path, name):
    bundle, out = copy_bundle("dcc-ecnn"), tmp_path / "out"
    for _ in range(2):
        audit(bundle, out=out, **CHEAP)
    (out / name).write_text("My own notes")
    with pytest.raises(InputError, match=f"{name} is not an audit's file.*--force"):
        audit(bundle, out=out, **CHEAP)
    assert (out / name).read_text() == "My own notes"
    audit(bundle, out=out, force=True, **CHEAP)
    assert (out / name).read_bytes() != b"My own notes"


def test_a_second_audit_into_one_folder_waits_for_the_first(copy_bundle, tmp_path):
    bundle, out, waiting = copy_bundle("dcc-ecnn"), tmp_path / "out", threading.Event()
    options = CHEAP | {"out": out, "remark": lambda line: "waiting" in line and waiting.set()}
    second = threading.Thread(target=audit, args=[bundle], kwargs=options)
    with exclusive(out, print):
        second.start()
        assert waiting.wait(60)
        assert not (out / "audit.json").exists()
    second.join()
    assert sorted(file.name for file in out.iterdir()) == ["audit.json", "evidence.npz", "report.html", "summary.md"]
