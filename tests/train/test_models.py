"""Every model of the two papers, through the same commands."""

import json

import pytest
import torch

from edgeproof.export import export
from edgeproof.runtime import InputError, InputShape
from edgeproof.train import load_checkpoint, train
from edgeproof.train.models import ConvNetConfig, DccEcnnConfig, SodefConfig, SonetConfig, build_model
from edgeproof.train.presets import PRESETS

COLOUR = InputShape(channels=3, height=32, width=32)
ONLY_IN_PYTORCH = {"neural-sde", "sodef", "sonet", "apode-star"}


def tiny(name):
    config = PRESETS[name]["small"].config
    if isinstance(config, DccEcnnConfig):
        return f"stem_channels = 8\ngrowth = 4\ndepths = {[1] * len(config.depths)}"
    if isinstance(config, ConvNetConfig):
        return "stem_channels = 8\nwidth = 8\ndepth = 1"
    return f"channels = 8\ngroups = 2\nsteps = {min(3, config.steps)}"


@pytest.mark.parametrize("name", PRESETS)
def test_each_model_trains_and_then_exports_and_audits_or_says_why_not(name, cli, npz, sample, tmp_path):
    data = npz(sample.train.items[:200], sample.train.labels[:200])
    (tmp_path / "tiny.toml").write_text(f"batch_size = 16\n[architecture]\n{tiny(name)}")
    code, out, _ = cli("train", name, "--data", data, "--out", "m", "--config", "tiny.toml", "--epochs", 4, "--json")
    losses = [epoch["loss"] for epoch in json.loads(out)["history"]]
    assert (code, load_checkpoint(tmp_path / "m").info.model.name) == (0, name)
    assert losses[1] < losses[0]

    code, _, err = cli("export", "m", "--data", data, "--out", "bundle")
    if name in ONLY_IN_PYTORCH:
        assert (code, "runs only in PyTorch" in err, (tmp_path / "bundle").exists()) == (2, True, False)
        return
    assert code == 0, err
    _, out, _ = cli("audit", "bundle", "--data", data, "--effort", "quick", "--eps", "0.02", "--samples", 8, "--json")
    result = json.loads(out)
    assert [candidate["name"] for candidate in result["candidates"]] == ["fp32", "int8-cpu"]
    assert not any("twin of" in doubt for candidate in result["candidates"] for doubt in candidate["doubts"])


def test_a_solver_that_cannot_be_unrolled_trains_but_does_not_export(cli, few, tmp_path):
    assert (
        cli("train", "odenet", "--data", few, "--out", "m", "--epochs", 1, "--solver", "midpoint", "--adjoint")[0] == 0
    )
    assert load_checkpoint(tmp_path / "m").info.model.adjoint
    with pytest.raises(InputError, match="solver midpoint, and only euler"):
        export(tmp_path / "m", out=tmp_path / "bundle")


def test_a_model_trained_by_the_adjoint_method_exports(few, tmp_path):
    train("apode", data=few, out=tmp_path / "m", epochs=1, architecture={"adjoint": True, "steps": 3})
    assert export(tmp_path / "m", out=tmp_path / "bundle", precisions=["fp32"]).variants[1].error < 1e-4


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_dcc_ecnns_baselines_are_its_size(preset):
    with torch.device("meta"):
        configs = [presets[preset].config for presets in PRESETS.values()]
        models = {c.name: build_model(c, COLOUR, 10) for c in configs if isinstance(c, (DccEcnnConfig, ConvNetConfig))}
    sizes = {name: sum(parameter.numel() for parameter in model.parameters()) for name, model in models.items()}
    assert list(sizes.values()) == pytest.approx([sizes["dcc-ecnn"]] * 6, rel=0.05)


def test_an_ensembles_members_learn_as_they_would_alone():
    model = build_model(ConvNetConfig(stem_channels=4, width=4, members=3, dropout=0), COLOUR, 10)
    images, labels, weight = torch.rand(4, 3, 32, 32), torch.arange(4), model.members[1][0].weight
    alone = torch.nn.functional.cross_entropy(model.members[1](images), labels)
    together = model.training_pass(images, labels, 0)[1]
    torch.testing.assert_close(torch.autograd.grad(together, weight), torch.autograd.grad(alone, weight))


def test_sodefs_map_is_orthogonal_its_jacobian_is_autograds_and_its_backbone_freezes():
    model, images = build_model(SodefConfig(channels=8, groups=2), COLOUR, 10), torch.rand(2, 3, 32, 32)
    stem = model.stem(images)
    pooled = (stem + model.block(None, stem)).mean(dim=(2, 3))
    torch.testing.assert_close(model.features(images).norm(dim=1), pooled.norm(dim=1))
    torch.nn.init.normal_(model.dynamics.weight, std=0.1)
    z = torch.randn(64)
    torch.testing.assert_close(model.jacobian(z[None])[0], torch.func.jacrev(lambda z: model.f(None, z))(z))
    for done, learning in ((0.5, [True, False]), (0.8, [False, True])):
        model.zero_grad()
        model.training_pass(images, torch.arange(2), done)[1].backward()
        assert [next(part.parameters()).grad is not None for part in (model.stem, model.dynamics)] == learning


def test_without_its_activations_sonets_dynamics_are_skew_symmetric():
    dynamics = build_model(SonetConfig(channels=4, groups=2), COLOUR, 10).dynamics.double()
    dynamics.act_y = dynamics.act_z = torch.nn.Identity()
    state = torch.randn(1, 12, 5, 5).double()
    assert dynamics(None, state).norm() > 1
    assert (state * dynamics(None, state)).sum().item() == pytest.approx(0, abs=1e-10)
