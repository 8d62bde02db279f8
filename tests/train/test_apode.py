import numpy as np
import pytest
import torch
from torch.nn import functional
from torchdiffeq import odeint

from edgeproof.train.models import Apode, ApodeConfig
from edgeproof.train.presets import PRESETS


def small(**options):
    torch.manual_seed(0)
    return Apode(ApodeConfig(channels=8, groups=2, downsamplings=2, **options), 1, 10).eval()


def record_calls(model):
    calls = []
    for index, function in enumerate(model.functions):
        function.register_forward_pre_hook(lambda _, inputs, index=index: calls.append((index, inputs[0].item())))
    return calls


@pytest.mark.parametrize(("name", "published"), [("odenet", 142_410), ("tisode", 141_130)])
def test_the_published_parameter_counts(name, published):
    model = Apode(PRESETS[name]["paper"].config, 1, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == published


@pytest.mark.parametrize(("p", "used"), [(1.0, 0), (0.0, 1)])
def test_at_p_0_or_1_it_is_a_plain_neural_ode(p, used):
    model, images = small(p=p).double(), torch.rand(3, 1, 28, 28).double()
    times = torch.tensor([0.0, 1.0]).double()
    plain = [
        model.head(odeint(f, model.stem(images), times, method="euler", options={"step_size": 0.05})[-1])
        for f in model.functions
    ]
    torch.testing.assert_close(model(images), plain[used])
    assert not torch.allclose(model(images), plain[1 - used], atol=1e-3)


@pytest.mark.parametrize("steps", [1, 3, 7, 20, 49, 100])
def test_each_step_evaluates_only_the_function_that_the_path_names(steps):
    model = small(steps=steps)
    calls, path = record_calls(model), np.random.default_rng(steps).integers(2, size=steps).tolist()
    model(torch.rand(2, 1, 28, 28), path)
    assert [index for index, _ in calls] == path
    assert [t for _, t in calls] == pytest.approx(np.arange(steps) / steps, abs=1e-6)


def test_draws_stay_on_at_test_time_and_favour_the_first_function_with_probability_p():
    model = small(p=0.8)
    calls, images = record_calls(model), torch.rand(1, 1, 28, 28)
    outputs = {model(images).sum().item() for _ in range(30)}
    assert len(outputs) > 25
    assert np.mean([index == 0 for index, _ in calls]) == pytest.approx(0.8, abs=0.05)


def test_gradients_reach_only_the_functions_on_the_path():
    model = small(steps=3)
    model(torch.rand(2, 1, 28, 28), [1, 1, 1]).sum().backward()
    assert all(parameter.grad is None for parameter in model.functions[0].parameters())
    assert model.functions[1].first.conv.weight.grad.abs().sum() > 0


def test_multi_apode_draws_each_function_with_its_own_probability():
    model = small(probabilities=(0.1, 0.0, 0.6, 0.3), steps=1000)
    assert np.bincount(model.draw_path()) / 1000 == pytest.approx([0.1, 0, 0.6, 0.3], abs=0.04)


def test_apode_star_has_only_its_members_paths():
    model = small(members=3)
    assert {tuple(model.draw_path()) for _ in range(60)} == set(map(tuple, model.member_paths.tolist()))
    assert len(model.member_paths.unique(dim=0)) == 3


def test_the_ode_ensemble_averages_two_plain_odes():
    ensemble, apode, images = small(ensemble=True), small(), torch.rand(2, 1, 28, 28)
    torch.testing.assert_close(ensemble(images), (apode(images, [0] * 20) + apode(images, [1] * 20)) / 2)


@pytest.mark.parametrize("steps", [5, 20])
def test_a_neural_sde_with_no_drift_is_a_brownian_motion(steps):
    model, ends = small(noise=0.3, probabilities=(1,), steps=steps).train(), []
    torch.nn.init.zeros_(model.functions[0].second.norm.weight)
    model.head.register_forward_pre_hook(lambda _, inputs: ends.append(inputs[0]))
    model(images := torch.rand(50, 1, 28, 28))
    assert (ends[0] - model.stem(images)).std().item() == pytest.approx(0.3, rel=0.03)


def test_tisodes_penalty_sums_the_late_steps_and_starts_after_a_twentieth_of_the_run():
    model = small(probabilities=(1,), time_channel=False, steady_state=0.01).double()
    images, labels = torch.rand(3, 1, 28, 28).double(), torch.arange(3)
    z, moved = model.stem(images), 0
    for step in range(30):
        slope = model.functions[0](None, z)
        z, moved = z + 0.05 * slope, moved + (step >= 18) * 0.05 * slope.abs()
    plain = functional.cross_entropy(model(images), labels)
    torch.testing.assert_close(model.training_pass(images, labels, 0.04)[1], plain)
    torch.testing.assert_close(model.training_pass(images, labels, 0.05)[1], plain + 0.01 * moved.mean())


@pytest.mark.parametrize("solver", ["midpoint", "heun3", "rk4", "dopri5", "bosh3"])
@torch.no_grad()
def test_other_solvers_equal_solving_each_interval_by_itself(solver):
    model, path = small(steps=5, solver=solver, tolerance=1e-6).double(), [0, 1, 1, 0, 1]
    z = model.stem(images := torch.rand(1, 1, 12, 12).double())
    for step, choice in enumerate(path):
        times = torch.tensor([step, step + 1]).double() / 5
        z = odeint(model.functions[choice], z, times, method=solver, rtol=1e-6, atol=1e-6)[-1]
    torch.testing.assert_close(model(images, path), model.head(z), rtol=0, atol=1e-4)


@pytest.mark.parametrize("solver", ["euler", "rk4", "dopri5"])
def test_the_adjoint_method_walks_the_same_path_backwards(solver):
    path, images, gradients = [0, 1, 1, 0, 0, 0, 1, 0, 1, 1], torch.rand(2, 1, 12, 12), []
    for adjoint in (False, True):
        model = small(steps=10, solver=solver, adjoint=adjoint).train()
        calls, total = record_calls(model), model(images, path).square().sum()
        calls.clear()
        total.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.functions.parameters()]))
    assert functional.cosine_similarity(*gradients, dim=0) > 0.97
    if solver == "euler":
        assert [index for index, _ in calls] == path[::-1]
