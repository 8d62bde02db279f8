"""The first rounds may run in bfloat16, but only where that costs the attack nothing."""

import numpy as np
import pytest
import torch

from edgeproof.audit import audit
from edgeproof.audit.attacks import gradients, halved
from edgeproof.audit.attacks.worst import WorstExamples
from edgeproof.audit.models.lineup import bundle_lineup
from edgeproof.datasets import SAMPLE
from edgeproof.perturb import Threat
from edgeproof.runtime import Bundle
from edgeproof.runtime.images import to_batch


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(halved, "has_bfloat16", lambda device: True)


@pytest.mark.parametrize(
    ("variant", "eps", "used"), [("fp32", 0.05, True), ("fp32", 1e-4, False), ("int8-cpu", 0.05, False)]
)
def test_it_is_used_only_where_its_noise_is_small_beside_the_attack(bundles, sample, variant, eps, used):
    model = bundle_lineup(Bundle.open(bundles["dcc-ecnn"]), [variant], "cpu").models[1]
    images, labels = torch.from_numpy(to_batch(sample.test.items[:32])), torch.tensor(sample.test.labels[:32])
    assert (halved.halved_twin(WorstExamples(model, images, labels, Threat(eps)), 32) is not None) is used


def test_the_audit_breaks_the_same_images_as_in_fp32(copy_bundle, tmp_path, monkeypatch):
    bundle, twins, robust = copy_bundle("dcc-ecnn"), [], []
    for choose in (lambda *given: twins.append(halved.halved_twin(*given)) or twins[-1], lambda *given: None):
        monkeypatch.setattr(gradients, "halved_twin", choose)
        audit(bundle, data=SAMPLE, variants=["fp32"], eps=0.05, samples=60, checks=["adversarial"], out=tmp_path / "a")
        with np.load(tmp_path / "a/evidence.npz") as evidence:
            robust.append(evidence["robust"][:, 0])
    assert twins[0] is not None
    assert 0.1 < robust[1].mean() < 0.7
    np.testing.assert_array_equal(*robust)
