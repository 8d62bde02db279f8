from dataclasses import replace

import numpy as np
import pytest
import torch
from sketch import Sketch
from toys import FAINT, SHAPE, STRONG, Tampered, make_data, reader, results, run, subject

from edgeproof.audit import sampling
from edgeproof.audit.attacks import efforts, gradients
from edgeproof.audit.attacks.efforts import AttackPlan, Round
from edgeproof.audit.attacks.signs import Sign, signs_shown
from edgeproof.audit.options import check_options
from edgeproof.audit.verdict.classes import ClassList
from edgeproof.audit.verdict.compare import judge
from edgeproof.datasets import Split
from edgeproof.graph import Twin
from edgeproof.perturb import Found
from edgeproof.runtime import InputShape

EFFORTS = ["quick", "standard", "full"]


def reasons(result):
    return " | ".join(result.candidates[0].reasons)


def replace_pgd(monkeypatch, propose, *, unfinished=False):
    def attack(model, images, labels, threat, **_):
        return Found(propose(images, labels), torch.ones(len(images)), torch.full((len(images),), unfinished))

    monkeypatch.setitem(efforts.PLANS, "quick", AttackPlan("pgd", attack, (Round(20), Round(100, 0))))


@pytest.mark.parametrize("effort", EFFORTS)
def test_a_robust_model_passes_against_its_rounded_self(effort):
    result = run(subject(reader(STRONG)), subject(reader(STRONG, rounded=True)), effort=effort, samples=200)
    assert (result.verdict, reasons(result), result.candidates[0].robust) == ("pass", "", 1)


@pytest.mark.parametrize("rounded", [False, True])
def test_equal_clean_accuracy_with_less_robustness_fails(rounded):
    (candidate,) = run(subject(reader(STRONG)), subject(reader(FAINT, rounded=rounded))).candidates
    assert (candidate.verdict, candidate.clean, candidate.robust) == ("fail", 1, 0)


@pytest.mark.parametrize("effort", ["quick", "standard"])
def test_corruptions_alone_can_fail_a_model(effort):
    result = run(subject(reader(STRONG)), subject(reader(FAINT)), checks=("clean", "corruption"), effort=effort)
    assert (result.verdict, "corruption" in reasons(result)) == ("fail", True)


@pytest.mark.parametrize("effort", ["quick", "standard"])
@pytest.mark.parametrize(("norm", "pixels"), [("linf", "float"), ("l2", "float"), ("linf", "uint8"), ("l2", "uint8")])
def test_robust_accuracy_is_the_true_one(effort, norm, pixels):
    data, eps = make_data(400), 66.9 / 255
    exact = np.mean(np.abs(data.items[:, 0, 0, 0] - 127.5) > (66 if pixels == "uint8" else 66.9))
    result = run(subject(reader(STRONG)), eps=eps, data=data, effort=effort, norm=norm, pixels=pixels)
    assert 0.3 < result.reference.robust == exact < 0.5


@pytest.mark.parametrize("factor", [0, torch.nan])
def test_dead_gradients_withhold_a_pass(factor):
    def kill(images):
        copy = images.clone()
        if copy.requires_grad:
            copy.register_hook(lambda gradient: gradient * factor)
        return copy

    masked = Tampered(reader(STRONG), kill)
    for twins in [(None, masked), (masked, None)]:
        result = run(*(subject(reader(STRONG), twin=twin) for twin in twins), samples=200, effort="quick")
        assert result.verdict == "inconclusive"
        assert "zero or non-finite gradients" in reasons(result)


@pytest.mark.parametrize(("effort", "sign"), [("quick", "made for another model"), ("standard", "without gradients")])
def test_misleading_gradients_are_caught_by_other_attacks_and_by_an_unlimited_budget(effort, sign):
    misleading = Tampered(reader(STRONG), lambda images: 2 * images.detach() - images)
    result = run(subject(reader(STRONG)), subject(reader(STRONG), twin=misleading), eps=0.26, effort=effort)
    assert result.candidates[0].robust == result.reference.robust < 0.5 < result.candidates[0].after["fgsm"]
    assert result.verdict == "inconclusive"
    assert sign in reasons(result)
    assert "may change every pixel" in reasons(result)


def test_the_engine_judges_and_a_twin_that_disagrees_is_reported():
    result = run(subject(reader(STRONG)), subject(reader(STRONG), twin=Twin(reader(FAINT))), samples=200)
    assert (result.verdict, result.candidates[0].robust) == ("inconclusive", 1)
    assert "do not fool its engine" in reasons(result)
    assert "does not match its engine" in reasons(result)


def test_one_step_beating_many_withholds_a_pass(monkeypatch):
    replace_pgd(monkeypatch, lambda images, labels: images)
    result = run(subject(reader(STRONG)), subject(reader(STRONG)), eps=0.26, effort="quick", samples=200)
    assert (result.verdict, "one attack step beats many" in reasons(result)) == ("inconclusive", True)


def test_an_attack_that_is_still_gaining_at_its_last_round_withholds_a_pass(monkeypatch):
    replace_pgd(monkeypatch, lambda images, labels: images, unfinished=True)
    result = run(subject(reader(STRONG)), subject(reader(STRONG)), effort="quick", samples=200)
    assert (result.verdict, "still gaining" in reasons(result)) == ("inconclusive", True)


def test_an_attack_that_leaves_the_ball_is_clipped(monkeypatch):
    replace_pgd(monkeypatch, lambda images, labels: 1 - images)
    assert run(subject(reader(STRONG)), effort="quick").reference.robust == 1


def test_two_attacks_that_break_different_halves_leave_nothing(monkeypatch):
    def breaks(label):
        return lambda images, labels: torch.where(labels.view(-1, 1, 1, 1) == label, 1 - images, images)

    monkeypatch.setattr(gradients, "fgsm", lambda model, images, labels, **_: breaks(0)(images, labels))
    replace_pgd(monkeypatch, breaks(1))
    found = run(subject(reader(FAINT)), effort="quick", data=make_data(400)).reference
    assert (found.alone["fgsm"], found.after["pgd"], found.robust) == (0.5, 0, 0)


@pytest.mark.parametrize("effort", ["quick", "standard"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_tie_on_a_saturated_output_is_found(effort, sign):
    def model(saturating):
        """The faint pixel raises or lowers both logits alike, which is harmless until they are clipped."""
        graph, weight = Sketch(SHAPE, 2), np.zeros((6, 2), np.float32)
        weight[STRONG], weight[FAINT] = (-1, 1), 20
        graph.output = graph.add(
            "MatMul", graph.add("Sub", graph.add("Flatten", graph.images), np.float32(0.5)), weight
        )
        if saturating:
            grid = np.float32(0.02), np.uint8(128 + sign * 80)
            graph.output = graph.add("DequantizeLinear", graph.add("QuantizeLinear", graph.output, *grid), *grid)
        return subject(graph.content)

    result = run(model(False), model(True), data=make_data(200), effort=effort)
    assert (result.reference.robust, result.candidates[0].clean) == (1, 1)
    assert (result.verdict, result.candidates[0].after["ties"]) == ("fail", 0.5)


def test_on_the_grid_an_l2_budget_that_is_spread_thinly_is_still_spent():
    graph, labels = Sketch(InputShape(channels=1, height=64, width=64), 2), np.ones(20, int)
    pixels = np.uint8(np.random.default_rng(0).integers(50, 200, (20, 64, 64, 1)))
    pixels[:, 32:] = 255 - pixels[:, :32]
    sums = graph.add("MatMul", graph.add("Flatten", graph.images), np.float32([[0, 1]] * 4096))
    graph.output = graph.add("Add", sums, np.float32([2048 - 150 / 255, 0]))  # 160 pixels of one level fit in eps.
    found = run(subject(graph.content), data=Split(pixels, labels), eps=0.05, norm="l2", pixels="uint8")
    assert (found.reference.clean, found.reference.robust) == (1, 0)


def test_a_copy_of_a_doubted_candidate_shares_its_doubts():
    candidates = [replace(subject(reader(STRONG)), sha256="same").lacking_twin(ValueError("it uses Det")) for _ in "ab"]
    result = run(subject(reader(STRONG)), *candidates, effort="quick", samples=200)
    assert [(c.verdict, "it uses Det" in c.reasons[0]) for c in result.candidates] == [("inconclusive", True)] * 2


def test_a_few_images_on_which_the_attack_faltered_count_against_a_pass():
    reference, candidate = results(np.ones(500)), results(np.ones(500), {Sign.TWIN_ONLY: 1.0 * (np.arange(500) < 8)})
    terms = check_options(eps=0.1, checks=["adversarial"]).terms
    classes = ClassList("ab", np.arange(2), 500)
    assert not list(signs_shown("model", candidate["adversarial"].signs))
    assert "faltered on 8 images" in judge(reference, candidate, terms, 0.05, [], classes).reasons[0]
    assert judge(candidate, candidate, terms, 0.05, [], classes).verdict == "inconclusive", "both show the sign"
    assert judge(candidate, candidate, terms, 0.05, [], classes, copy=True).verdict == "pass"


def test_broken_images_get_no_more_compute():
    counts = {}
    for pixel in (STRONG, FAINT):
        sizes = []
        run(subject(reader(pixel), twin=Tampered(reader(pixel), lambda x, sizes=sizes: sizes.append(len(x)) or x)))
        counts[pixel] = sum(sizes) / 400
    assert counts[FAINT] < 6 < 15 < counts[STRONG]


@pytest.mark.parametrize(("effort", "samples"), [("quick", 400), ("standard", 400), ("full", 120)])
def test_a_model_right_on_70_percent_of_its_paths_scores_70_percent_however_many_attacks_run(effort, samples):
    model = subject(reader(STRONG, signs=[1, -1]), probabilities=(0.7, 0.3))
    found = run(model, effort=effort, samples=samples).reference
    assert (found.clean, found.robust) == pytest.approx((0.7, 0.7), abs=3 * (0.21 / 4 / samples) ** 0.5)


def test_each_image_is_scored_on_paths_of_its_own():
    model = subject(reader(STRONG, signs=[1, -1]), probabilities=(0.7, 0.3))
    scores = model.score(torch.ones(500, 1, 2, 3), torch.ones(500, dtype=torch.long))
    assert scores.var() == pytest.approx(0.7 * 0.3 / 4, rel=0.2)


@pytest.mark.parametrize(
    ("pixel", "options", "reason"),
    [
        (FAINT, {"eps": 0.1}, "too little to lose"),
        (STRONG, {"eps": 0.001}, "below 1/255"),
        (STRONG, {"eps": 0.0039, "pixels": "uint8"}, "below 1/255"),
        (5, {"eps": 0.004}, "chance"),
    ],
)
def test_there_is_no_empty_pass(pixel, options, reason):
    result = run(subject(reader(pixel)), subject(reader(pixel)), **options)
    assert max(drop.upper for drop in result.candidates[0].drops.values()) < 0.02
    assert (result.verdict, reason in reasons(result)) == ("inconclusive", True)


def test_the_sample_grows_until_it_settles_and_the_looks_share_the_error_rate(monkeypatch):
    sizes = [sampling.planned_sizes(*case) for case in [(1200, None), (90, None), (90, 40)]]
    assert sizes == [[500, 1200], [90], [40]]
    monkeypatch.setattr(sampling, "PLANNED_SIZES", (160, 300, 3000))
    result = run(subject(reader(STRONG)), subject(reader(STRONG)), samples=None)
    assert (result.verdict, result.samples) == ("pass", 300), "160 would do for a single look"
    assert result.candidates[0].drops["clean"].upper == pytest.approx(1 - (0.05 / 3) ** (1 / 300), rel=0.03)


def test_copies_of_a_few_images_are_no_evidence():
    result = run(subject(reader(STRONG)), subject(reader(STRONG)), data=make_data()[np.arange(900) % 10])
    assert (result.verdict, result.samples) == ("inconclusive", 10)
