import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import as_run
import numpy as np
import pytest

from edgeproof.audit import audit
from edgeproof.datasets import SAMPLE
from edgeproof.export import export
from edgeproof.runtime import Bundle, load
from edgeproof.runtime.engines import BACKENDS
from edgeproof.runtime.images import to_batch
from edgeproof.runtime.probes import logit_error, probe_images
from edgeproof.runtime.records import METHOD, AuditRecord, interface_digest, write_record
from edgeproof.runtime.terms import Terms


@pytest.fixture
def images(sample):
    return to_batch(sample.test.items[:45])


@pytest.fixture
def no_named_backend(monkeypatch):
    monkeypatch.delenv("EDGEPROOF_BACKEND")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("variant", ["reference", "fp32"])
def test_fp32_is_computed_in_fp32(bundles, model_name, variant, images):
    ours, theirs = (load(bundles[model_name], variant=variant, backend=b, seed=0) for b in ("openvino", "cpu"))
    assert logit_error(ours.run(images), theirs.run(images)) < 1e-5


@pytest.mark.skipif(not as_run.BF16, reason="this processor has no bf16")
def test_bf16_is_computed_in_bf16(bundles, images):
    ours, exact = (load(bundles["dcc-ecnn"], variant="bf16-openvino", backend=b) for b in ("openvino", "cpu"))
    assert 1e-4 < logit_error(ours.run(images), exact.run(images)) < 0.05


def test_an_answer_depends_on_neither_its_batch_nor_other_threads(bundles, images):
    """An attack's example would otherwise stop working when it is scored again."""
    run = load(bundles["dcc-ecnn"], variant="int8-openvino", backend="openvino").run
    alone = np.concatenate([run(image[None]) for image in images])
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda count: run(images[:count]), [0, 1, 2, 9, 16, 17, 30, 45] * 3):
            np.testing.assert_array_equal(found, alone[: len(found)])


def test_random_paths_run_as_on_onnx_runtime(checkpoints, few, images, tmp_path):
    options = {"data": few, "paths": "random", "steps": 2, "targets": ["openvino"], "precisions": ["int8"]}
    bundle = export(checkpoints["apode"], out=tmp_path / "b", **options).bundle
    ours, theirs = (load(bundle, variant="int8-openvino-s2", backend=b, seed=1) for b in ("openvino", "cpu"))
    found = [ours.run(images[:3]) for _ in range(6)]
    assert max(logit_error(each, theirs.run(images[:3])) for each in found) < 0.02
    assert len({each.tobytes() for each in found}) > 1


def test_its_telemetry_is_never_imported(bundles):
    program = (
        "import sys, numpy; from edgeproof.runtime import load\n"
        "load(sys.argv[1], backend='openvino').predict(numpy.zeros((28, 28), 'uint8'))\n"
        "print('openvino' in sys.modules, [name for name in sys.modules if 'telemetry' in name or 'ovc' in name])"
    )
    done = subprocess.run([sys.executable, "-c", program, bundles["dcc-ecnn"]], capture_output=True, text=True)
    assert done.stdout == "True []\n", done.stderr


@pytest.mark.parametrize(
    ("passes", "chosen"),
    [
        ([], ("cpu", "fp32")),
        ([("openvino", "int8-openvino", 1)], ("openvino", "int8-openvino")),
        ([("openvino", "int8-openvino", 2), ("cpu", "int8-cpu", 1)], ("cpu", "int8-cpu")),
        ([("openvino", "fp32", 1), ("cpu", "int8-cpu", 2)], ("openvino", "fp32")),
    ],
)
def test_load_takes_the_fastest_pair_of_engine_and_variant(copy_bundle, no_named_backend, passes, chosen):
    bundle = Bundle.open(copy_bundle("dcc-ecnn"))
    terms = Terms(eps=0.1, norm="linf", pixels="float", effort="standard", checks=("adversarial",), max_drop=0.02)
    for backend, name, latency in passes:
        hashes = {"sha256": bundle.variant(name).sha256, "reference_sha256": bundle.variant("reference").sha256}
        hashes["interface_sha256"] = interface_digest(bundle.manifest)
        facts = {"created": datetime(2026, 1, 1), "method": METHOD, "terms": terms, "samples": 999, "verdict": "pass"}
        engine = BACKENDS[backend].identity()
        record = AuditRecord(variant=name, engine=engine, reasons=(), drops={}, latency_ms=latency, **hashes, **facts)
        write_record(bundle, record)
    classifier = load(bundle.folder)
    assert (classifier.engine.runs_on.backend, classifier.variant) == chosen
    assert load(bundle.folder, backend="cpu").variant != "int8-openvino"


def test_a_named_variant_gets_the_backend_that_it_was_made_for(bundles, no_named_backend):
    names = "fp32", "int8-openvino", "int8-cpu", "int8-tensorrt"
    backends = [load(bundles["dcc-ecnn"], variant=name).engine.runs_on.backend for name in names]
    assert backends == ["cpu", "openvino", "cpu", "cpu"]


def test_anyones_files_are_judged_by_the_backend_that_is_named(test_data):
    models, options = test_data.parent / "models", {"std": [1 / 255], "checks": ["clean"], "samples": 300}
    files = {"model": models / "resnet8-int8.onnx", "reference": models / "resnet8-float.onnx"}
    ours, theirs = (audit(**files, data=test_data / "cifar10", backend=b, **options) for b in ("openvino", "cpu"))
    assert (ours.engine.backend, ours.reference.clean) == ("openvino", theirs.reference.clean)
    assert ours.candidates[0].clean == pytest.approx(theirs.candidates[0].clean, abs=0.04)


def test_a_file_is_attacked_on_it(bundles):
    files = {"model": bundles["dcc-ecnn"] / "int8-openvino.onnx", "reference": bundles["dcc-ecnn"] / "fp32.onnx"}
    result = audit(
        **files, data=SAMPLE, backend="openvino", eps=4 / 255, samples=24, effort="quick", checks=["adversarial"]
    )
    assert (result.engine.backend, result.candidates[0].doubts) == ("openvino", ())
    assert 0 < result.candidates[0].robust < result.candidates[0].clean


@pytest.mark.parametrize("name", ["int8-openvino", *as_run.BF16])
def test_its_variants_record_its_own_answers_to_the_probes(bundles, name):
    classifier = load(bundles["dcc-ecnn"], variant=name, backend="openvino")
    recorded = Bundle.open(bundles["dcc-ecnn"]).variant(name).probe_logits
    np.testing.assert_allclose(classifier.run(probe_images(classifier.input)), recorded, atol=1e-6)
