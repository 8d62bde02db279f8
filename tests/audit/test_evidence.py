import json

import numpy as np
import pytest
from PIL import Image

from edgeproof.audit import audit
from edgeproof.audit import run as auditing
from edgeproof.datasets import SAMPLE
from edgeproof.runtime import load

QUICK = {"data": SAMPLE, "effort": "quick", "eps": 0.04}


def evidence_in(folder):
    with np.load(folder / "evidence.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize(("norm", "eps", "order"), [("linf", 0.04, np.inf), ("l2", 0.8, 2)])
def test_the_evidence_holds_each_images_strongest_example(copy_bundle, sample, tmp_path, norm, eps, order):
    bundle = copy_bundle("dcc-ecnn")
    before = {file.name for file in bundle.iterdir()}
    result = audit(bundle, **QUICK | {"eps": eps}, norm=norm, samples=50, seed=7, out=tmp_path / "out")
    evidence = evidence_in(tmp_path / "out")
    assert {file.name for file in bundle.iterdir()} - before == {"audits"}
    assert (evidence["seed"], json.loads(str(evidence["audit"]))) == (7, result.model_dump(mode="json"))
    np.testing.assert_array_equal(evidence["images"], sample.test.items[evidence["indices"]])
    np.testing.assert_array_equal(evidence["labels"], sample.test.labels[evidence["indices"]])

    changes = (evidence["examples"] - evidence["images"][:, None] / 255).reshape(50, 3, -1)
    lengths = np.linalg.norm(changes, order, axis=2)
    assert lengths.max() <= eps + 1e-5
    assert lengths[evidence["robust"] == 1].min() > eps / 2, "the unbroken ones have their strongest example too"
    for column, model in enumerate(result.models):
        answers = load(bundle, variant=evidence["models"][column]).logits(evidence["examples"][:, column]).argmax(1)
        within_reach = evidence["found_by"][:, column] == "within reach"
        np.testing.assert_array_equal(answers == evidence["labels"], evidence["robust"][:, column] + within_reach)
        assert 0.1 < evidence["robust"][:, column].mean() == model.robust < model.clean


@pytest.mark.parametrize(("norm", "eps"), [("linf", 10.6 / 255), ("l2", 0.8)])
def test_uint8_examples_still_fool_the_served_model_once_saved_as_png(copy_bundle, tmp_path, norm, eps):
    bundle, options = copy_bundle("dcc-ecnn"), QUICK | {"eps": eps, "norm": norm, "variants": ["int8-cpu"]}
    audit(bundle, **options, pixels="uint8", samples=60, out=tmp_path / "out")
    evidence = evidence_in(tmp_path / "out")
    changes = (evidence["examples"][:, 1] - evidence["images"].astype(int)).reshape(60, -1) / 255
    assert np.linalg.norm(changes, 2 if norm == "l2" else np.inf, axis=1).max() <= eps + 1e-6
    broken = np.flatnonzero(
        (evidence["robust"] < evidence["clean"])[:, 1] & (evidence["found_by"][:, 1] != "within reach")
    )
    for row in broken:
        Image.fromarray(evidence["examples"][row, 1, ..., 0]).save(tmp_path / f"{row}.png")
    answers = load(bundle, variant="int8-cpu").logits([tmp_path / f"{row}.png" for row in broken]).argmax(1)
    assert len(broken) > 10
    assert (answers != evidence["labels"][broken]).all()


def test_an_interrupted_audit_resumes_and_ends_as_an_unbroken_one_does(copy_bundle, tmp_path, monkeypatch):
    bundle, options, measure = copy_bundle("apode"), QUICK | {"samples": 24, "variants": ["fp32"]}, auditing.measure
    calls = []

    def interrupted(*arguments):
        if len(calls) == 3:
            calls.append("interrupted")
            raise KeyboardInterrupt
        calls.append(arguments)
        return measure(*arguments)

    monkeypatch.setattr(auditing, "chunk_size", lambda shape: 6)
    whole = audit(bundle, **options, out=tmp_path / "whole")
    monkeypatch.setattr(auditing, "measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        audit(bundle, **options, out=tmp_path / "out")
    damaged, *_ = (tmp_path / "out").glob("unfinished-*/*.npz")
    damaged.write_bytes(damaged.read_bytes()[:500])

    other = audit(bundle, **options | {"eps": 0.05, "samples": 6}, out=tmp_path / "out")
    assert not other.notes, "other terms reuse nothing"
    resumed = audit(bundle, **options, out=tmp_path / "out")
    assert (len(calls), "had measured 12" in resumed.notes[-1]) == (4 + 1 + 2, True)
    assert resumed.candidates[0].drops == whole.candidates[0].drops
    np.testing.assert_array_equal(
        evidence_in(tmp_path / "out")["examples"], evidence_in(tmp_path / "whole")["examples"]
    )
    assert not list((tmp_path / "out").glob("unfinished-*"))


def test_images_that_were_measured_without_a_twin_are_not_resumed_with_one(copy_bundle, tmp_path, monkeypatch):
    """They met only the weaker attacks, and the doubt about those would be gone."""
    bundle, options = copy_bundle("dcc-ecnn"), QUICK | {"samples": 4, "variants": ["fp32"], "out": tmp_path / "out"}
    with monkeypatch.context() as patch:
        patch.setattr(
            "edgeproof.audit.run._with_working_twin", lambda model, _: model.lacking_twin(MemoryError("no memory"))
        )
        patch.setattr("edgeproof.audit.journal.Journal.discard", lambda journal: None)
        assert audit(bundle, **options).reference.doubts
    assert list((tmp_path / "out").glob("unfinished-*/*.npz"))
    assert not [note for note in audit(bundle, **options).notes if "resumed" in note]


def test_the_time_estimate_comes_before_any_progress(copy_bundle):
    heard = []
    audit(
        copy_bundle("dcc-ecnn"),
        data=SAMPLE,
        effort="quick",
        samples=5,
        progress=lambda *a: heard.append(a),
        remark=heard.append,
    )
    assert heard[0].startswith("Auditing 5 images will take")
    assert ("auditing", 5, 5, "") in heard
