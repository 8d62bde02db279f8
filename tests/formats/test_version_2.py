"""Files of format version 2, which every later release must open whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
from fields import within

from edgeproof.runtime import Bundle, load
from edgeproof.runtime.records import choose_variant, interface_digest, read_records
from edgeproof.runtime.verify import verify
from edgeproof.train import load_checkpoint

V2 = Path(__file__).parent / "v2"
BUNDLES = sorted(file.parent for file in V2.glob("*/manifest.json"))


@pytest.mark.parametrize("folder", BUNDLES, ids=lambda folder: folder.name)
def test_each_bundle_opens_with_every_field_variant_and_verdict(folder):
    bundle = Bundle.open(folder)
    assert within(json.loads((folder / "manifest.json").read_text()), bundle.manifest.model_dump(mode="json"))
    assert not bundle.manifest.unknown_variants
    for name in bundle.manifest.variants:
        load(folder, variant=name, backend="cpu")  # It checks the probe logits.
    digests = [record.interface_sha256 for record in read_records(bundle)]
    assert digests == [interface_digest(bundle.manifest)] * len(list(folder.glob("audits/*")))


def test_a_pass_that_did_not_judge_the_labels_of_a_sigmoid_no_longer_makes_the_default(tmp_path):
    bundle = Bundle.open(shutil.copytree(V2 / "bundle", tmp_path / "bundle"))
    for file in bundle.folder.glob("audits/*"):
        written = json.loads(file.read_text())
        written["terms"] |= {"effort": "standard", "checks": ["clean"], "eps": None}
        file.write_text(json.dumps(written | {"verdict": "pass", "fp32_latency_ms": None}))
    choice = choose_variant(bundle, read_records(bundle)[0].engine)
    assert (choice.variant, "did not read its scores as a sigmoid does" in choice.reason) == ("fp32", True)


def test_a_photo_is_scaled_fed_and_answered_as_the_original_did():
    """These are ONNX Runtime's answers on the original file, for the photo as Pillow stretched and cropped it."""
    (prediction,) = load(V2 / "bundle").predict(V2 / "photo.png")
    np.testing.assert_allclose(prediction.probabilities, [0.537827, 0.581715, 0.431251], atol=1e-5)
    assert prediction.label == "bee"


def test_the_evidence_replays_as_agreement(tmp_path):
    result = verify(shutil.copytree(V2 / "bundle", tmp_path / "b"), evidence=V2 / "evidence.npz", variants=["fp32"])
    assert (result.terms.measure, result.variants[0].clean, result.variants[0].replayed) == ("agreement", 1, 0.375)


def test_the_checkpoint_opens_with_every_field():
    with safetensors.safe_open(V2 / "model.safetensors", "pt") as file:
        written = json.loads(file.metadata()["edgeproof"])
    checkpoint = load_checkpoint(V2 / "model.safetensors")
    assert within(written, checkpoint.info.model_dump(mode="json"))
    assert (checkpoint.info.format_version, checkpoint.info.input.reduces_jpegs) == (2, True)
