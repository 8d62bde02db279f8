import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from edgeproof.runtime.verdict import Drop, decide, overall, paired_drop


def drop_of(worse, better, images, alpha=0.05):
    same = images - worse - better
    return paired_drop(
        np.repeat([1, 0, 1], [worse, better, same]), np.repeat([0, 1, 1], [worse, better, same]), alpha=alpha
    )


@pytest.mark.parametrize(("worse", "images"), [(0, 1), (0, 50), (0, 1000), (3, 200), (150, 10_000)])
def test_with_losses_only_the_bound_is_clopper_and_pearsons(worse, images):
    exact = stats.binomtest(worse, images, alternative="less").proportion_ci(0.95).high
    assert exact <= drop_of(worse, 0, images).upper <= exact * 1.04


def test_identical_answers_pass_only_on_enough_images():
    assert decide([drop_of(0, 0, 100)], 0.02) == "inconclusive"
    assert decide([drop_of(0, 0, 160)], 0.02) == "pass"


def test_on_many_images_the_bound_is_nearly_as_tight_as_students():
    drops = np.repeat([1, -1, 0], [400, 300, 9300])
    student = stats.ttest_1samp(drops, 0, alternative="less").confidence_interval().high
    assert student < drop_of(400, 300, 10_000).upper < student + 0.0003


@pytest.mark.parametrize("images", [50, 200, 1000, 10_000])
@pytest.mark.parametrize("gains", [0, 0.005, 0.05])
def test_with_the_true_drop_at_the_limit_the_exact_chance_of_a_pass_is_at_most_5_percent(images, gains):
    """Sums the trinomial over the outcomes that pass. For each count of gains, those are the few losses."""
    chance, most, by_gains = 0, -1, stats.binom(images, gains)
    for better in range(int(by_gains.ppf(1e-4)), int(by_gains.isf(1e-4)) + 1):
        most = max(most, better + int(images * 0.01) - 10 if images == 10_000 else most)
        while decide([drop_of(most + 1, better, images)], 0.02) == "pass":
            most += 1
        chance += by_gains.pmf(better) * stats.binom.cdf(most, images - better, (gains + 0.02) / (1 - gains))
    assert chance <= 0.05
    assert images < 1000 or chance > 0.025, "a bound that never passes would be valid too"


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.25, 0.5, 1])] * 2), min_size=1, max_size=40))
def test_the_bounds_enclose_the_mean_and_mirror_each_other(pairs):
    reference, candidate = np.array(pairs).T
    drop, mirrored = paired_drop(reference, candidate), paired_drop(candidate, reference)
    assert -1 <= drop.lower <= drop.mean + 1e-9 <= drop.upper + 2e-9 <= 1 + 2e-9
    assert (drop.lower, drop.upper) == (-mirrored.upper, -mirrored.lower)


def test_a_pass_needs_every_check_and_one_check_can_fail():
    good, unsure, bad = (Drop(mean=mean, lower=mean - 0.01, upper=mean + 0.01) for mean in (0, 0.02, 0.04))
    verdicts = [decide(drops, 0.02) for drops in ([good, good], [good, unsure], [unsure, bad], [])]
    assert verdicts == ["pass", "inconclusive", "fail", "inconclusive"]
    assert [overall(verdicts[:count]) for count in range(4)] == [None, "pass", "inconclusive", "fail"]
