import pytest
import torch

from edgeproof.perturb import fgsm, gaussian_noise, margin, pgd, project

EPS = 0.05


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def problem(generator):
    """A two-class linear model, whose worst example is known in closed form."""
    weight = torch.randn(2, 16, generator=generator)
    images, labels = torch.rand(50, 1, 4, 4, generator=generator), torch.zeros(50, dtype=torch.long)
    worst = (images + EPS * (weight[1] - weight[0]).sign().view(4, 4)).clamp(0, 1)
    return (lambda x: x.flatten(1) @ weight.T), images, labels, worst


@pytest.mark.parametrize("confidence", [1, 1e6])
def test_both_attacks_find_the_optimum_however_confident_the_model(problem, generator, confidence):
    linear, images, labels, worst = problem

    def model(x):
        return confidence * linear(x)

    torch.testing.assert_close(fgsm(model, images, labels, eps=EPS), worst)
    torch.testing.assert_close(pgd(model, images, labels, eps=EPS, generator=generator), worst)


def test_pgd_beats_fgsm_on_a_curved_model_and_stays_in_the_ball(generator):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    images = torch.rand(200, 1, 4, 4)
    labels = model(images).argmax(dim=1)
    many, one = pgd(model, images, labels, eps=0.3, generator=generator), fgsm(model, images, labels, eps=0.3)
    assert margin(model(many), labels).mean() < margin(model(one), labels).mean()
    assert (many - images).abs().max() <= 0.3 + 1e-6
    assert 0 <= many.min() <= many.max() <= 1


def test_eot_sees_through_a_models_randomness(problem, generator):
    linear, images, labels, worst = problem

    def model(x):
        return linear(x) + x.flatten(1) @ (2 * torch.randn(16, 2, generator=generator))

    def gap(draws):
        return (margin(linear(fgsm(model, images, labels, eps=EPS, draws=draws)), labels) - best).mean()

    best = margin(linear(worst), labels)
    assert gap(200) < gap(1) / 10


def test_projection_repairs_anything():
    images = torch.tensor([0.0, 0.5, 0.5, 1.0])
    proposals = torch.tensor([-3, torch.nan, torch.inf, 2])
    torch.testing.assert_close(project(proposals, images, 0.1), torch.tensor([0, 0.5, 0.6, 1]))


def test_gaussian_noise_has_the_given_strength(generator):
    noisy = gaussian_noise(torch.full((10, 3, 32, 32), 0.5), 0.1, generator=generator)
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((0.5, 0.1), abs=0.003)
