"""Graphs whose rounding is all that an attacker can use, or all that protects them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from sawtooth import EPS, ROUNDERS, SIDE, f32, images, sawtooth
from sketch import Sketch
from toys import run, subject

from benchmarks.random_search import search_after_audit
from edgeproof.audit import audit
from edgeproof.audit.attacks import efforts
from edgeproof.audit.attacks.efforts import RoundingPlan
from edgeproof.graph import Twin
from edgeproof.runtime import InputShape


def with_plan(monkeypatch, **ladders):
    plan = efforts.PLANS["quick"]
    rounding = RoundingPlan(**{"steps": ((0, 0),), "queries": ((0, 0),)} | ladders)
    monkeypatch.setitem(efforts.PLANS, "quick", replace(plan, rounding=rounding))


@pytest.mark.parametrize("rounder", ROUNDERS)
@pytest.mark.parametrize("effort", ["quick", "standard"])
def test_what_only_the_rounding_gives_away_is_found(rounder, effort):
    result = run(subject(sawtooth()), subject(sawtooth(rounder)), data=images(60), eps=EPS, effort=effort, max_drop=10)
    (candidate,) = result.candidates
    assert (result.reference.robust, candidate.clean, candidate.after["fgsm"]) == (1, 1, 1)
    assert (result.verdict, candidate.robust) == ("fail", 0)
    assert "rounding" not in result.reference.after


@pytest.mark.parametrize("rounds", [{"steps": ((30, 0),)}, {"queries": ((1500, 0),)}])
def test_each_half_of_the_attack_works_alone(monkeypatch, rounds):
    with_plan(monkeypatch, **rounds)
    found = run(subject(sawtooth("quantized")), data=images(40), eps=EPS, effort="quick").reference
    assert found.after["pgd"] > 0.9
    assert found.after["rounding"] < 0.1


@pytest.mark.parametrize(
    ("norm", "eps", "pixels"), [("linf", EPS, "uint8"), ("l2", 0.3, "float"), ("l2", 0.3, "uint8")]
)
def test_it_works_under_every_threat(norm, eps, pixels):
    options = {"data": images(20, (0.4, 0.45)), "eps": eps, "norm": norm, "pixels": pixels, "effort": "quick"}
    found = run(subject(sawtooth("quantized", most=1)), **options).reference
    assert found.after["rounding"] < found.after["pgd"] - 0.5


def test_errors_that_must_be_at_three_quarters_of_their_worst_are_found():
    result = run(subject(sawtooth()), subject(sawtooth("quantized", most=0.2)), data=images(160), eps=EPS)
    assert result.verdict == "fail"


def test_rounding_that_cannot_close_the_lead_costs_nothing_and_passes():
    result = run(subject(sawtooth()), subject(sawtooth("quantized", most=0.05)), data=images(160), eps=EPS)
    assert (result.verdict, result.candidates[0].robust, result.candidates[0].within_reach) == ("pass", 1, 0)


def test_images_within_reach_when_the_budget_ends_count_as_lost_but_prove_no_fail(monkeypatch):
    with_plan(monkeypatch, queries=((10, 30),))
    result = run(subject(sawtooth()), subject(sawtooth("quantized")), data=images(160), eps=EPS, effort="quick")
    (candidate,) = result.candidates
    assert (candidate.after["rounding"], candidate.robust, candidate.within_reach) == (1, 0, 160)
    assert (result.verdict, candidate.drops["adversarial"].lower < 0) == ("inconclusive", True)
    assert "closing in" in candidate.reasons[0]


def test_a_reference_that_only_counts_as_broken_helps_no_candidate_to_pass(monkeypatch):
    with_plan(monkeypatch, queries=((10, 30),))
    options = {"data": images(160, (0.02, 0.3)), "eps": EPS, "effort": "quick"}
    reference, exact, rounded = (subject(sawtooth(*given)) for given in [("quantized", 0.2), (), ("floored", 0.2)])
    drop, both = (candidate.drops for candidate in run(reference, exact, rounded, **options).candidates)
    assert both["adversarial"].upper > 0.3
    assert drop["adversarial"].mean < -0.3
    assert drop["adversarial"].upper > -0.1


def deaf(rounded):
    """The second pixel is always mid-grey and could outvote the first, unless a coarse grid swallows its changes."""
    graph = Sketch(InputShape(channels=1, height=SIDE, width=SIDE), 2)
    x = graph.add("Sub", graph.add("Flatten", graph.images), f32(0.5))
    second = graph.add("MatMul", x, f32(np.eye(SIDE**2, 1, -1)))
    second = graph.add("Round", second) if rounded else second
    score = graph.add("Add", graph.add("MatMul", x, f32(np.eye(SIDE**2, 1))), graph.add("Mul", second, f32(4)))
    graph.output = graph.add("MatMul", score, f32([[-5, 5]]))
    return subject(graph.content)


def test_a_rounded_file_that_looks_more_robust_than_its_float_form_does_not_pass():
    data, candidate = images(200), replace(deaf(True), made_from_reference=True)
    data.items[:, 0, 1] = 128
    result = run(deaf(False), candidate, data=data, eps=EPS, effort="quick")
    assert 0.3 < result.reference.robust < 0.7 < result.candidates[0].robust
    assert result.verdict == "inconclusive"
    assert sum("rounding cannot add robustness" in reason for reason in result.candidates[0].reasons) == 2
    assert any(
        "its own float form" in doubt for doubt in run(deaf(True), data=data, eps=EPS, effort="quick").reference.doubts
    )


@pytest.mark.parametrize("rounder", ROUNDERS)
def test_the_twin_can_leave_its_rounding_out(rounder):
    twin, x = Twin(sawtooth(rounder)), torch.rand(8, 1, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(twin.unrounded(x), Twin(sawtooth())(x), atol=1e-4, rtol=0)
    torch.testing.assert_close(twin.rippled(x, depth=1, sharpness=2), twin(x))
    assert (twin(x) - twin.unrounded(x)).abs().max() > 0.05


def test_an_independent_search_finds_nothing_more_after_a_standard_audit(tmp_path, npz, monkeypatch):
    data = images(100, (0.06, 0.44))
    onnx.save(onnx.load_from_string(sawtooth("quantized", most=0.3)), file := tmp_path / "int8.onnx")
    options = {"data": npz(data.items, data.labels), "eps": EPS, "checks": ["clean", "adversarial"], "out": tmp_path}

    def taken_off(effort):
        audit(file, effort=effort, **options)
        found = search_after_audit(file, tmp_path / "evidence.npz", 1000)
        assert found.audited > 0.1
        return found.audited - found.searched

    with_plan(monkeypatch)
    assert taken_off("standard") == 0 < 0.1 < taken_off("quick")
