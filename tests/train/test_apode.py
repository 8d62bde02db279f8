import numpy as np
import pytest
import torch
from torchdiffeq import odeint

from edgeproof.train.models import Apode, ApodeConfig


def small(**options):
    torch.manual_seed(0)
    return Apode(ApodeConfig(channels=8, groups=2, downsamplings=2, **options), 1, 10).eval()


def record_calls(model):
    calls = []
    for index, function in enumerate(model.functions):
        function.register_forward_pre_hook(lambda _, inputs, index=index: calls.append((index, float(inputs[0]))))
    return calls


def test_one_function_with_stem_and_head_has_the_published_parameter_count():
    model = Apode(ApodeConfig(), 1, 10)
    del model.functions[1]
    assert sum(parameter.numel() for parameter in model.parameters()) == 142_410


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
