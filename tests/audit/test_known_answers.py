"""The audit on hand-built graphs whose true robustness is known.

In the data, the first pixel is a strong sign of the class (0.5 +- 0.2 to 0.3) and the second a faint one
(0.5 +- 0.02). At eps 0.1, a model that reads the first is fully robust, and one that reads the second not at all.
"""

import numpy as np
import pytest
import torch

from edgeproof.audit import Twin, measure
from edgeproof.audit.compare import compare
from edgeproof.audit.doubts import about_the_twin
from edgeproof.audit.options import check_terms
from edgeproof.audit.sampling import Sampler, planned_sizes
from edgeproof.audit.subject import Subject
from edgeproof.datasets import Fingerprints, Split
from edgeproof.export.graph import Graph
from edgeproof.runtime import InputShape
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.manifest import Paths
from edgeproof.runtime.progress import silent

SHAPE = InputShape(channels=1, height=2, width=3)
STRONG, FAINT = 0, 1


def make_data(count=3000):
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    pixels = rng.random((count, 6))
    pixels[:, STRONG] = 0.5 + (2 * labels - 1) * rng.uniform(0.2, 0.3, count)
    pixels[:, FAINT] = 0.5 + (2 * labels - 1) * 0.02
    return Split(np.rint(255 * pixels).astype(np.uint8).reshape(count, *SHAPE.hwc), labels)


def reader(pixel, *, rounded=False, signs=None):
    graph = Graph(SHAPE, 2, path_steps=1 if signs else None)
    x = graph.add("Flatten", "images")
    if rounded:
        grid = np.float32(1 / 255), np.uint8(0)
        x = graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, *grid), *grid)
    x = graph.add("Sub", x, np.float32(0.5))
    if signs:
        x = graph.add("Mul", x, graph.add("Gather", np.float32(signs), "path"))
    graph.output = graph.add("MatMul", x, np.outer(np.eye(6)[pixel], [-10, 10]).astype(np.float32))
    return graph.to_onnx().SerializeToString()


def subject(model, *, twin=None, probabilities=None):
    paths = probabilities and Paths(steps=1, probabilities=probabilities, seed=0, masks=((0,),))
    return Subject("model", "fp32", CpuEngine(model), twin or Twin(model), paths, np.random.default_rng(0))


def run(reference, candidate, *, eps=0.1, sizes=(400,), data=None, checks=("clean", "adversarial")):
    found = compare(
        reference,
        [candidate],
        Sampler(data or make_data(), SHAPE, Fingerprints(), 0),
        check_terms(eps, "quick", checks, 2),
        sizes=sizes,
        batch=100,
        known_doubts={},
        generator=torch.Generator().manual_seed(0),
        progress=silent,
    )
    return found.judgements[candidate], found.tallies[candidate]


def test_a_robust_model_passes_against_its_rounded_self():
    judgement, tally = run(subject(reader(STRONG)), subject(reader(STRONG, rounded=True)))
    assert (judgement.verdict, judgement.reasons, tally.mean("adversarial")) == ("pass", (), 1)


@pytest.mark.parametrize("rounded", [False, True])
def test_equal_clean_accuracy_with_less_robustness_fails(rounded):
    judgement, tally = run(subject(reader(STRONG)), subject(reader(FAINT, rounded=rounded)))
    assert (judgement.verdict, tally.mean("clean"), tally.mean("adversarial")) == ("fail", 1, 0)


def test_noise_alone_can_fail_a_model():
    judgement, _ = run(subject(reader(STRONG)), subject(reader(FAINT)), checks=("clean", "corruption"))
    assert judgement.verdict == "fail"
    assert "corruption" in judgement.reasons[0]


def test_robust_accuracy_is_the_true_one():
    data = make_data(400)
    exact = np.mean(np.abs(data.items[:, 0, 0, 0] / 255 - 0.5) > 0.26)
    _, tally = run(subject(reader(STRONG)), subject(reader(STRONG)), eps=0.26, data=data)
    assert 0.3 < tally.mean("adversarial") == exact < 0.5


@pytest.mark.parametrize("factor", [0, torch.nan])
def test_dead_gradients_withhold_a_pass(factor):
    true = Twin(reader(STRONG))

    def masked(images, path):
        copy = images.clone()
        if copy.requires_grad:
            copy.register_hook(lambda gradient: gradient * factor)
        return true(copy, path)

    for reference, candidate in [(None, masked), (masked, None)]:
        judgement, _ = run(subject(reader(STRONG), twin=reference), subject(reader(STRONG), twin=candidate))
        assert judgement.verdict == "inconclusive"
        assert "zero or non-finite gradients" in judgement.reasons[0]


def test_misleading_gradients_are_caught_by_the_other_models_examples():
    true = Twin(reader(STRONG))
    misleading = subject(reader(STRONG), twin=lambda images, path: true(2 * images.detach() - images, path))
    judgement, tally = run(subject(reader(STRONG)), misleading, eps=0.26)
    assert tally.mean("adversarial") < 0.5 < tally.mean("pgd")
    assert judgement.verdict == "inconclusive"
    assert "made for another model" in judgement.reasons[0]


def test_the_engine_judges_and_a_twin_that_disagrees_is_reported():
    liar = subject(reader(STRONG), twin=Twin(reader(FAINT)))
    judgement, tally = run(subject(reader(STRONG)), liar)
    assert (judgement.verdict, tally.mean("adversarial")) == ("inconclusive", 1)
    assert "do not fool its engine" in judgement.reasons[0]
    assert "does not match its engine" in next(about_the_twin(liar, torch.rand(8, *SHAPE.chw)))


def test_one_step_beating_many_withholds_a_pass(monkeypatch):
    monkeypatch.setattr(measure, "pgd", lambda model, images, labels, **_: images)
    judgement, _ = run(subject(reader(STRONG)), subject(reader(STRONG)), eps=0.26)
    assert judgement.verdict == "inconclusive"
    assert "one attack step beats many" in judgement.reasons[0]


def test_an_attack_that_leaves_the_ball_is_clipped(monkeypatch):
    monkeypatch.setattr(measure, "pgd", lambda model, images, labels, **_: 1 - images)
    assert run(subject(reader(STRONG)), subject(reader(STRONG)))[1].mean("adversarial") == 1


def test_two_attacks_that_break_different_halves_leave_nothing(monkeypatch):
    for name, label in [("fgsm", 0), ("pgd", 1)]:
        monkeypatch.setattr(
            measure, name, lambda m, x, y, label=label, **_: torch.where(y.view(-1, 1, 1, 1) == label, 1 - x, x)
        )
    _, tally = run(subject(reader(STRONG)), subject(reader(FAINT)))
    assert tally.mean("fgsm") + tally.mean("pgd") == 1
    assert tally.mean("adversarial") == 0


def test_a_model_right_on_70_percent_of_its_paths_scores_70_percent_on_independent_paths():
    model = subject(reader(STRONG, signs=[1, -1]), probabilities=(0.7, 0.3))
    _, tally = run(subject(reader(STRONG)), model)
    assert (tally.mean("clean"), tally.mean("adversarial")) == pytest.approx((0.7, 0.7), abs=0.04)
    assert tally["adversarial"][:100].var() == pytest.approx(0.7 * 0.3 / 4, rel=0.4)


@pytest.mark.parametrize(
    ("pixel", "eps", "reason"),
    [(FAINT, 0.1, "too little to lose"), (STRONG, 0.001, "below 1/255"), (5, 0.004, "chance")],
)
def test_there_is_no_empty_pass(pixel, eps, reason):
    judgement, _ = run(subject(reader(pixel)), subject(reader(pixel)), eps=eps)
    assert max(drop.upper for drop in judgement.drops.values()) < 0.02
    assert judgement.verdict == "inconclusive"
    assert reason in judgement.reasons[0]


def test_the_sample_grows_until_it_settles_and_the_looks_share_the_error_rate():
    judgement, tally = run(subject(reader(STRONG)), subject(reader(STRONG)), sizes=(160, 300, 3000))
    assert (judgement.verdict, len(tally["clean"])) == ("pass", 300), "160 would do for a single look"
    assert judgement.drops["clean"].upper == pytest.approx(1 - (0.05 / 3) ** (1 / 300), rel=0.03)
    assert [planned_sizes(1200, None), planned_sizes(90, None), planned_sizes(90, 40)] == [[500, 1200], [90], [40]]


def test_copies_of_a_few_images_are_no_evidence():
    judgement, tally = run(subject(reader(STRONG)), subject(reader(STRONG)), data=make_data()[np.arange(900) % 10])
    assert (judgement.verdict, len(tally["clean"])) == ("inconclusive", 10)
