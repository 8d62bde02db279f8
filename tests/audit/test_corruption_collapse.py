"""A gain in one corruption hides no loss in another: simulated both ways, and on real graphs.

`EDGEPROOF_TRIALS=1000 pytest -s tests/audit/test_corruption_collapse.py` prints the rates.
"""

import os

import numpy as np
import pytest
from sketch import Sketch
from toys import run, subject

from edgeproof.audit import Sampler, Screen, check_options
from edgeproof.audit.checks import Results
from edgeproof.audit.checks.check import Rows
from edgeproof.audit.checks.corruption import CorruptionRows
from edgeproof.audit.verdict.classes import ClassList
from edgeproof.audit.verdict.compare import judge
from edgeproof.datasets import Fingerprints, Split
from edgeproof.perturb.corruptions import CORRUPTIONS, GROUPS
from edgeproof.runtime import InputShape
from edgeproof.runtime.verdict import ALPHA, decide

TRIALS = int(os.environ.get("EDGEPROOF_TRIALS", 40))
TERMS = check_options(checks=["corruption"]).terms
NOISE = GROUPS["noise"]


def verdicts(drops, *, differing=0.02, images=500, alpha=ALPHA):
    """For each simulated audit: its verdict, and the one that the mean alone would give.

    Each image has five copies. The two models differ by chance on `differing` of them, and then by `drops`.
    """
    rng, drop, found = np.random.default_rng(0), np.array([drops.get(kind, 0) for kind in CORRUPTIONS]), []
    labels, lost, gained = np.arange(images) % 2, differing / 2 + drop.clip(0), differing / 2 - drop.clip(None, 0)
    for _ in range(TRIALS):
        kinds, draws = rng.random((images, len(CORRUPTIONS))).argsort(axis=1)[:, :5], rng.random((images, 5))
        cells = np.full((2, images, len(CORRUPTIONS), 5), np.nan, np.float32)
        cells[:, np.arange(images)[:, None], kinds, np.arange(5)] = draws < 1 - gained[kinds], draws > lost[kinds]
        pair = (
            Results(labels, {"clean": Rows(scores=np.ones(images)), "corruption": CorruptionRows.of(c)}) for c in cells
        )
        judged = judge(*pair, TERMS, alpha, [], ClassList("ab", np.arange(2), images))
        found.append((judged.verdict, decide(judged.drops.values(), TERMS.max_drop)))
    (now, by_the_mean) = np.array(found).T
    plain = np.mean(by_the_mean == "pass")
    rates = ", ".join(f"{verdict} {np.mean(now == verdict):.1%}" for verdict in ("pass", "inconclusive", "fail"))
    print(f"\n{drops}, differing {differing}, {images} images: {rates}; by the mean, pass {plain:.1%}")
    return now, by_the_mean


@pytest.mark.parametrize(("loss", "most_passes", "fewest_fails"), [(0.7, 0, 1), (0.2, 0.03, 0.95), (0.13, 0.25, 0.6)])
def test_a_gross_loss_in_one_corruption_is_caught_on_500_images(loss, most_passes, fewest_fails):
    """With the error rate of the first of three looks, as in a default audit."""
    now, by_the_mean = verdicts({"contrast": loss} | dict.fromkeys(NOISE, -0.25), alpha=ALPHA / 3)
    assert np.mean(by_the_mean == "pass") > 0.8
    assert (np.mean(now == "pass") <= most_passes, np.mean(now == "fail") >= fewest_fails) == (True, True)


def test_gains_do_not_pay_for_losses_that_are_spread_too_thinly_to_be_gross():
    now, by_the_mean = verdicts(dict.fromkeys(CORRUPTIONS, 0.05) | dict.fromkeys(NOISE, -0.25))
    assert (np.mean(by_the_mean == "pass") > 0.9, "pass" in now) == (True, False)


@pytest.mark.parametrize(("differing", "images"), [(0.01, 200), (0.02, 500), (0.1, 500), (0.2, 2000)])
def test_a_file_with_no_real_loss_passes_as_often_as_by_the_mean_alone(differing, images):
    now, by_the_mean = verdicts({}, differing=differing, images=images)
    assert np.mean(now == "pass") >= np.mean(by_the_mean == "pass") - 0.03
    assert np.mean(now == "fail") <= 0.01


@pytest.mark.parametrize("differing", [0.02, 0.1])
def test_so_does_one_that_only_gains(differing):
    gaining, _ = verdicts(dict.fromkeys(NOISE, -0.25), differing=differing)
    _, plain = verdicts({}, differing=differing)
    assert np.mean(gaining == "pass") >= np.mean(plain == "pass") - 0.08


SHAPE = InputShape(channels=1, height=16, width=16)


def halves(count=500):
    """The class is the brighter half."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    pixels = rng.integers(90, 130, (count, 16, 16, 1))
    pixels[:, :8] += 36 * (2 * labels - 1)[:, None, None, None]
    return Split(np.uint8(pixels), labels)


def comparing_halves(dead_zone):
    """It takes a smaller difference than `dead_zone` for the first class, as a coarse input would."""
    graph, sides = Sketch(SHAPE, 2), np.repeat([1, -1], 128) / 128
    graph.output = graph.add(
        "Gemm", graph.add("Flatten", graph.images), np.float32(np.outer(sides, [0, 1])), np.float32([dead_zone, 0])
    )
    return subject(graph.content)


def test_a_fall_at_low_contrast_is_a_fail_that_names_it_and_the_screen_rejects_it():
    reference, candidate = comparing_halves(0), comparing_halves(0.07)
    result = run(reference, candidate, data=halves(), checks=["corruption"], eps=None, samples=500, max_drop=8)
    assert (result.verdict, result.candidates[0].drops["corruption"].upper < 0.08) == ("fail", True)
    assert any(
        reason.startswith("under contrast, its accuracy fell from 100.0%") for reason in result.candidates[0].reasons
    )
    options = check_options(checks=["corruption"], max_drop=8)
    screened = Screen(reference, Sampler(halves(1000), SHAPE, Fingerprints(), 0), "ab", options, None, 2000)(candidate)
    assert (screened.kept, screened.collapse.startswith("under contrast")) == (False, True)
