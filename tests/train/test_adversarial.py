import json

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from edgeproof.audit import audit
from edgeproof.datasets import SAMPLE
from edgeproof.export import export
from edgeproof.runtime import InputShape
from edgeproof.train import train
from edgeproof.train.models import DccEcnnConfig, build_model
from edgeproof.train.objective import Objective, divergence
from edgeproof.train.presets import PRESETS

QUICK = {
    "data": SAMPLE,
    "architecture": {"stem_channels": 16, "width": 16, "depth": 1, "dropout": 0},
    "optimizer": "muon",
    "learning_rate": 0.01,
    "augmentation": "none",
    "epochs": 2,
    "validation": 100,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("adversarial"), {}
    for method in (None, "pgd", "trades"):
        options = {"adversarial": "1/10", "method": method, "attack_steps": 2} if method else {}
        result = train("resnet", out=folder / f"{method}.safetensors", **QUICK, **options)
        results[method] = result, export(result.checkpoint, out=folder / str(method), precisions=["fp32"]).bundle
    return results


@pytest.mark.parametrize("method", ["pgd", "trades"])
def test_it_withstands_the_audit_far_better_and_the_audit_takes_its_eps(trained, method):
    options = {"data": SAMPLE, "samples": 200, "effort": "quick", "checks": ["adversarial"]}
    plain, robust = audit(trained[None][1], eps=0.1, **options), audit(trained[method][1], **options)
    assert robust.eps == 0.1
    assert "adversarially trained with" in " ".join(robust.notes)
    assert robust.reference.robust > plain.reference.robust + 0.2
    assert trained[method][0].history[-1].validation.robust == pytest.approx(robust.reference.robust, abs=0.15)


def test_another_eps_or_norm_is_not_overruled_by_the_trained_one(trained, cli):
    command = ["audit", trained["pgd"][1], "--data", SAMPLE, "--samples", 20, "--effort", "quick", "--json"]
    assert json.loads(cli(*command, "--eps", "0.05")[1])["eps"] == 0.05
    assert json.loads(cli(*command, "--norm", "l2")[1])["eps"] > 0.3


@pytest.mark.parametrize("method", ["pgd", "trades"])
def test_examples_stay_in_the_growing_ball_and_attacks_leave_batch_norm_alone(method):
    model = build_model(DccEcnnConfig(stem_channels=4, growth=2), InputShape(channels=1, height=16, width=16), 10)
    recipe = PRESETS["dcc-ecnn"]["small"].recipe.model_copy(update={"adversarial": 0.1, "method": method})
    images, calls = torch.rand(4, 1, 16, 16), []
    model.register_forward_pre_hook(lambda module, inputs: calls.append((module.training, inputs[0])))
    for done, eps in ((0.1, 0.05), (0.5, 0.1)):
        calls.clear()
        Objective(model, recipe, 10)(images, torch.arange(4), done, torch.Generator())
        learned_from = [inputs for training, inputs in calls if training]
        assert len(learned_from) == (1 if method == "pgd" else 2)
        assert (learned_from[-1] - images).abs().max().item() == pytest.approx(eps, abs=1e-6)
        assert 0 <= learned_from[-1].min() <= learned_from[-1].max() <= 1


def test_trades_divergence_runs_from_the_clean_answer_to_the_attacked_one():
    clean, attacked = torch.randn(2, 5, 10)
    expected = kl_divergence(Categorical(logits=clean), Categorical(logits=attacked))
    np.testing.assert_allclose(divergence(clean, attacked), expected, rtol=1e-4)
