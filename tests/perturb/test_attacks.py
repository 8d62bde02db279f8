from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyautoattack.autopgd_base import APGDAttack

from edgeproof.perturb import Threat, apgd, arc, fgsm, gaussian_noise, margin, paper_pgd, pgd
from edgeproof.perturb.autoattack import gradient_parts, square

THREAT = Threat(0.05)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def problem(generator):
    """A two-class linear model, whose worst example is known in closed form."""
    weight = torch.randn(2, 16, generator=generator)
    images, labels = torch.rand(50, 1, 4, 4, generator=generator), torch.zeros(50, dtype=torch.long)
    worst = (images + THREAT.eps * (weight[1] - weight[0]).sign().view(4, 4)).clamp(0, 1)
    return (lambda x: x.flatten(1) @ weight.T), images, labels, worst


def curved(classes=3, shape=(1, 4, 4)):
    torch.manual_seed(0)
    images = torch.rand(200, *shape)
    layers = [torch.nn.Linear(images[0].numel(), 64), torch.nn.ReLU(), torch.nn.Linear(64, classes)]
    model = torch.nn.Sequential(torch.nn.Flatten(), *layers).requires_grad_(False)
    layers[2].bias -= model(images).mean(dim=0)
    return model, images, model(images).argmax(dim=1)


@pytest.mark.parametrize("confidence", [1, 1e6])
def test_every_attack_finds_the_optimum_however_confident_the_model(problem, generator, confidence):
    linear, images, labels, worst = problem
    arguments = (lambda x: confidence * linear(x)), images, labels, THREAT
    for found in (fgsm(*arguments), paper_pgd(*arguments)):
        torch.testing.assert_close(found, worst)
    for attack in (pgd, apgd, partial(apgd, targets=1 - labels)):
        torch.testing.assert_close(attack(*arguments, generator=generator).examples, worst)


def test_in_l2_the_margin_falls_by_eps_times_the_weights_length(problem, generator):
    linear, images, labels, _ = problem
    images, length = 0.4 + images / 5, torch.linalg.vector_norm(margin(linear(torch.eye(16)), labels[:16]))
    for attack in (pgd, apgd):
        found = attack(linear, images, labels, Threat(0.3, "l2"), generator=generator)
        torch.testing.assert_close(found.margins, margin(linear(images), labels) - 0.3 * length, atol=0.01, rtol=0)


def test_pgd_beats_fgsm_on_a_curved_model_and_stays_in_the_ball(generator):
    model, images, labels = curved()
    many, one = (
        pgd(model, images, labels, Threat(0.3), generator=generator).examples,
        fgsm(model, images, labels, Threat(0.3)),
    )
    assert margin(model(many), labels).mean() < margin(model(one), labels).mean()
    assert (many - images).abs().max() <= 0.3 + 1e-6
    assert 0 <= many.min() <= many.max() <= 1


@pytest.mark.parametrize(("threat", "norm"), [(Threat(0.2), "Linf"), (Threat(0.6, "l2"), "L2")])
def test_apgd_climbs_as_high_as_pyautoattacks(generator, threat, norm):
    model, images, labels = curved()
    theirs = APGDAttack(model, norm=norm, eps=threat.eps).perturb(images, labels, best_loss=True)
    ours = apgd(model, images, labels, threat, generator=generator).examples
    falls = [(margin(model(images), labels) - margin(model(found), labels)).mean() for found in (ours, theirs)]
    assert falls[0] > 0.99 * falls[1]


def test_a_search_says_when_it_was_cut_short(generator):
    images, labels, calls = torch.full((2, 1, 1, 1), 0.5), torch.zeros(2, dtype=torch.long), []

    def sinking(x):  # The first image's lead falls with every call, and the second's does not.
        calls.append(x)
        return torch.stack([torch.tensor([30.0 - len(calls), 9]) + 0 * x.flatten(), torch.zeros(2)], dim=1)

    assert apgd(sinking, images, labels, THREAT, generator=generator, steps=20).unfinished.tolist() == [True, False]


def test_eot_sees_through_a_models_randomness(problem, generator):
    linear, images, labels, worst = problem

    def model(x):
        return linear(x) + x.flatten(1) @ (2 * torch.randn(16, 2, generator=generator))

    def gap(draws):
        return (margin(linear(fgsm(model, images, labels, THREAT, draws=draws)), labels) - best).mean()

    best = margin(linear(worst), labels)
    assert gap(200) < gap(1) / 10


def test_arc_fools_a_member_where_the_averaged_gradient_is_zero():
    def member(sign):
        return lambda x: torch.stack([0.5 + sign * 10 * (x.flatten() - 0.5), torch.zeros(len(x))], dim=1)

    images, labels = torch.full((1, 1, 1, 1), 0.5), torch.zeros(1, dtype=torch.long)
    assert fgsm(lambda x: member(1)(x) + member(-1)(x), images, labels, Threat(0.1)).equal(images)
    assert arc([(0.4, member(-1)), (0.6, member(1))], images, labels, Threat(0.1)).item() == pytest.approx(0.4)


def test_arc_fools_both_of_two_members_that_read_different_pixels():
    def member(pixel):
        return lambda x: torch.stack([x[:, 0, 0, pixel] - 0.45, torch.zeros(len(x))], dim=1)

    found = arc([(0.5, member(0)), (0.5, member(1))], torch.full((1, 1, 1, 2), 0.5), torch.tensor([0]), Threat(0.1))
    assert (found < 0.45).all()


@pytest.mark.parametrize(
    ("classes", "random", "parts"), [(2, False, 2), (3, False, 2), (5, False, 3), (2, True, 1), (3, True, 2)]
)
def test_autoattack_takes_any_class_count_and_leaves_torchs_generator_alone(classes, random, parts):
    model, images, labels = curved(classes)
    attacks = gradient_parts(model, Threat(0.3), classes=classes, random=random, seed=1)
    state = torch.get_rng_state()
    assert len(attacks) == parts
    for attack in attacks:
        assert (model(attack(images[:20], labels[:20])).argmax(dim=1) == labels[:20]).float().mean() < 0.2
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("threat", [Threat(0.2), Threat(2, "l2")])
@pytest.mark.parametrize("shape", [(1, 14, 14), (3, 5, 9), (1, 28, 28)])
def test_square_takes_any_shape(threat, shape):
    model, images, labels = curved(shape=shape)
    found = threat.admit(square(model, images[:30], labels[:30], threat, queries=100, seed=0), images[:30])
    assert (model(found).argmax(dim=1) == labels[:30]).float().mean() < 0.3


def test_square_does_not_take_a_tie_for_a_win():
    def tied(x):  # The first class wins the tie until both of two pixels are raised.
        return torch.stack([torch.zeros(len(x)), (x[:, 0, 0, :2] > 0.5).all(dim=1).float()], dim=1)

    images, labels = torch.full((20, 1, 4, 4), 0.5), torch.zeros(20, dtype=torch.long)
    assert tied(square(tied, images, labels, Threat(0.1), queries=300, seed=0)).argmax(dim=1).float().mean() > 0.9


@given(st.floats(0, 0.9), st.sampled_from(["linf", "l2"]), st.booleans(), st.integers(0, 1000))
def test_whatever_is_proposed_is_admitted_inside_the_threat(eps, norm, uint8, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(0, 256, (4, 3, 5, 5), generator=generator) / 255
    proposals = images + torch.randn(images.shape, generator=generator) * torch.tensor([0.001, 0.1, 1, 1e30]).view(
        4, 1, 1, 1
    )
    proposals[:, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    found = (threat := Threat(eps, norm, uint8)).admit(proposals, images)
    assert (
        torch.linalg.vector_norm((found - images).flatten(1), 2 if norm == "l2" else torch.inf, dim=1).max()
        <= eps + 2e-6
    )
    assert 0 <= found.min() <= found.max() <= 1
    assert not uint8 or found.equal((255 * found).round() / 255)
    torch.testing.assert_close(threat.admit(found, images), found)


def test_gaussian_noise_has_the_given_strength(generator):
    noisy = gaussian_noise(torch.full((10, 3, 32, 32), 0.5), 0.1, generator=generator)
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((0.5, 0.1), abs=0.003)
