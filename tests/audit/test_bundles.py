import json

import numpy as np
import onnxruntime
import pytest
from as_run import BF16
from PIL import Image

from edgeproof.audit import audit
from edgeproof.datasets import SAMPLE
from edgeproof.runtime import Bundle, InputError, load
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.images import to_batch
from edgeproof.runtime.records import read_records


def test_a_default_audit_of_a_real_bundle(copy_bundle, model_name, sample, npz, tmp_path):
    bundle, test = copy_bundle(model_name), sample.test[:100]
    result = audit(bundle, data=npz(test.items, test.labels), out=tmp_path / "out")
    assert (result.terms.effort, [model.doubts for model in result.models]) == ("standard", [()] * 3)
    assert [candidate.name for candidate in result.candidates] == ["fp32", "int8-cpu"]
    assert [variant.name for variant in result.not_audited] == [
        *BF16,
        "int8-openvino",
        "fp16-tensorrt",
        "int8-tensorrt",
    ]
    assert 0.25 < result.reference.robust / result.reference.clean < 0.75
    for candidate in result.candidates:
        session = onnxruntime.InferenceSession(bundle / f"{candidate.name}.onnx")
        assert candidate.clean == np.mean(
            session.run(None, {"images": to_batch(test.items)})[0].argmax(1) == test.labels
        )
        assert list(candidate.after)[:5] == ["fgsm", "apgd-ce", "apgd-t", "square", "transfer"]
        assert ("rounding" in candidate.after) == (candidate.name == "int8-cpu")
        assert candidate.robust <= min(candidate.after.values()) <= candidate.alone["fgsm"] < candidate.clean
        assert len(candidate.corruption_errors.by_corruption) == 15
        assert candidate.robust == pytest.approx(result.reference.robust, abs=0.06)
    kept = {record.variant: (record.verdict, record.terms) for record in read_records(Bundle.open(bundle))}
    assert kept == {candidate.name: (candidate.verdict, result.terms) for candidate in result.candidates}
    assert json.loads((tmp_path / "out/audit.json").read_text())["samples"] == 100


def test_int8_is_not_taken_for_robust(copy_bundle, model_name):
    result = audit(copy_bundle(model_name), data=SAMPLE, variants=["int8-cpu"], eps=0.4, samples=60)
    assert result.candidates[0].after["apgd-ce"] < 0.02
    assert result.verdict == "inconclusive"


@pytest.mark.gpu
def test_on_a_gpu_every_attack_runs_through_a_cuda_twin(copy_bundle, model_name):
    result = audit(copy_bundle(model_name), data=SAMPLE, eps=0.05, samples=16, effort="full", attacks=["paper", "arc"])
    assert (result.twin_device, [model.doubts for model in result.models]) == ("cuda", [()] * 3)
    assert all(model.robust < model.clean for model in result.models)


def test_a_seed_repeats_an_audit(copy_bundle):
    bundle = copy_bundle("apode")
    first, second = (
        audit(bundle, data=SAMPLE, eps=0.03, samples=40, variants=["fp32"], effort="quick") for _ in range(2)
    )
    assert first.candidates[0].drops == second.candidates[0].drops
    assert first.reference.robust == second.reference.robust


def test_a_variant_for_another_target_never_passes_here(copy_bundle):
    result = audit(copy_bundle("dcc-ecnn"), data=SAMPLE, variants=["fp32", "fp16-tensorrt"], checks=["clean"])
    assert [candidate.verdict for candidate in result.candidates] == ["pass", "inconclusive"]
    assert "only simulated" in result.candidates[1].reasons[0]
    assert (result.eps, result.reference.robust) == (None, None)


def test_training_images_are_left_out_or_else_withhold_the_pass(copy_bundle, sample, npz):
    bundle, seen, unseen = copy_bundle("dcc-ecnn"), sample.train[:300], sample.test[:200]
    result = audit(bundle, data=npz(seen.items, seen.labels), variants=["fp32"], checks=["clean"])
    assert (result.verdict, result.samples) == ("inconclusive", 300)
    assert "used in training" in result.candidates[0].reasons[0]

    mixed = npz(np.concatenate([seen.items, unseen.items]), np.concatenate([seen.labels, unseen.labels]))
    result = audit(bundle, data=mixed, variants=["fp32"], checks=["clean"])
    assert (result.verdict, result.samples) == ("pass", 200)
    assert "300" in result.notes[0]


def test_data_sorted_by_class_is_sampled_across_classes(copy_bundle, sample, npz):
    bundle, ordered = copy_bundle("dcc-ecnn"), sample.test[np.argsort(sample.test.labels != 6)]  # Shirts, the hardest.
    part, whole = (
        audit(bundle, data=npz(ordered.items, ordered.labels), checks=["clean"], samples=n) for n in (90, 1000)
    )
    assert part.reference.clean == pytest.approx(whole.reference.clean, abs=0.1)


def test_one_image_is_enough_to_run(copy_bundle, sample, npz):
    result = audit(copy_bundle("apode"), data=npz(sample.test.items[:1], sample.test.labels[:1]))
    assert (result.verdict, result.samples) == ("inconclusive", 1)


def test_labels_out_of_range_are_refused(bundles, sample, npz):
    with pytest.raises(InputError, match="label 10"):
        audit(bundles["apode"], data=npz(sample.test.items[:20], np.arange(20) % 11))


def test_class_folders_in_another_order_are_matched_by_name(copy_bundle, sample, npz, tmp_path):
    test = sample.test[:60]
    for index, (pixels, label) in enumerate(zip(test.items, test.labels, strict=True)):
        if label:  # The first class has a slash in its name.
            (folder := tmp_path / "photos" / sample.classes[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[..., 0]).save(folder / f"{index}.png")
    bundle, rest = copy_bundle("dcc-ecnn"), test[test.labels > 0]
    by_name, by_number = (
        audit(bundle, data=d, checks=["clean"]) for d in (tmp_path / "photos", npz(rest.items, rest.labels))
    )
    assert by_name.reference.clean == by_number.reference.clean > 0.6


def test_the_papers_protocol_and_arc_run_by_name_and_add_to_the_worst_case(copy_bundle):
    options = {"variants": ["fp32"], "eps": 0.05, "samples": 30, "effort": "quick", "checks": ["adversarial"]}
    result = audit(copy_bundle("apode"), data=SAMPLE, attacks=["paper", "arc"], **options)
    (fixed,) = result.candidates
    assert set(fixed.alone) == set(result.reference.alone) == {"fgsm", "paper-noise", "paper-pgd", "arc"}
    assert fixed.robust <= min(fixed.alone["paper-pgd"], fixed.alone["arc"])
    assert max(fixed.alone["paper-pgd"], fixed.alone["arc"], result.reference.alone["arc"]) < fixed.clean - 0.1


def test_a_standard_pass_makes_int8_eligible_to_be_served(copy_bundle):
    bundle = copy_bundle("dcc-ecnn")
    options = {"variants": ["int8-cpu"], "eps": 0.01, "samples": 60, "max_drop": 15, "checks": ["clean", "adversarial"]}
    assert audit(bundle, data=SAMPLE, effort="quick", **options).verdict == "pass"
    assert load(bundle).variant == "fp32"
    assert audit(bundle, data=SAMPLE, **options).verdict == "pass"
    assert load(bundle).variant == "int8-cpu"


def test_a_read_only_bundle_is_audited_all_the_same(bundles, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("edgeproof.runtime.records.write_record", refuse)
    result = audit(bundles["dcc-ecnn"], data=SAMPLE, variants=["fp32"], checks=["clean"])
    assert result.verdict == "pass"
    assert "Read-only" in result.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "did you mean 8/255"),
        ({"eps": -0.1}, "from 0"),
        ({"eps": float("nan")}, "from 0"),
        ({"samples": 0}, "at least one"),
        ({"checks": []}, "checks must be"),
        ({"checks": ["clean", "robust"]}, "checks must be"),
        ({"eps": -1, "norm": "l2"}, "from 0"),
        ({"norm": "l1"}, "no norm 'l1'"),
        ({"attacks": ["cw"]}, "no attack 'cw'"),
        ({"attacks": ["arc"], "norm": "l2"}, "linf norm only"),
        ({"max_drop": 0}, "points"),
        ({"variants": ["int4"]}, "no variant 'int4'"),
    ],
)
def test_bad_options_are_refused(bundles, options, message):
    with pytest.raises(InputError, match=message):
        audit(bundles["apode"], data=SAMPLE, **options)


def test_int8_that_passes_but_is_slower_is_said_to_be_and_is_not_served(copy_bundle, monkeypatch):
    bundle, real = copy_bundle("dcc-ecnn"), CpuEngine.__init__

    def timed(self, model, **options):
        real(self, model, **options)
        self.latency_ms = lambda images, path=None: 2.0 if b"QuantizeLinear" in model else 1.0

    monkeypatch.setattr(CpuEngine, "__init__", timed)
    result = audit(bundle, data=SAMPLE, variants=["int8-cpu"], eps=1 / 255, samples=60, max_drop=11)
    assert result.verdict == "pass"
    assert any("int8-cpu is slower than fp32 here (2.00 ms against 1.00" in note for note in result.notes)
    assert (load(bundle).variant, load(bundle).reason) == ("fp32", "int8-cpu passed an audit, but is slower here")
