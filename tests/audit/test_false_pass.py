"""The whole decision procedure, simulated with the true drop exactly at the limit.

`EDGEPROOF_TRIALS=2000 pytest -s tests/audit/test_false_pass.py` prints the rates for every population and size.
"""

import os
from itertools import product

import numpy as np
import pytest
from scipy import stats
from toys import results

from edgeproof.audit.models.model import SCORING_PATHS, ModelUnderTest
from edgeproof.audit.options import check_options
from edgeproof.audit.sampling import planned_sizes
from edgeproof.audit.verdict import compare as comparing
from edgeproof.audit.verdict.classes import ClassList
from edgeproof.audit.verdict.compare import compare
from edgeproof.audit.verdict.enough import likely_enough
from edgeproof.runtime.verdict import paired_drop

TRIALS = int(os.environ.get("EDGEPROOF_TRIALS", 1500))
MOST_PASSES = stats.binom.ppf(0.99, TRIALS, 0.05)

# Kinds of image: their share, and the chance that the reference and the candidate are right on one.
POPULATIONS = {
    "losses only": [(0.7, 1, 1), (0.28, 0, 0), (0.02, 1, 0)],
    "losses and gains": [(0.7, 1, 1), (0.24, 0, 0), (0.04, 1, 0), (0.02, 0, 1)],
    "random reference": [(0.7, 1, 1), (0.2, 0, 0), (0.06, 0.6, 0), (0.04, 0.6, 1)],
}
CASES = [("losses only", 200), ("losses only", None), ("losses and gains", 1000)]
if "EDGEPROOF_TRIALS" in os.environ:
    CASES = list(product(POPULATIONS, [50, 200, 1000, 10_000, None]))


def pass_rate(population, samples, max_drop, trials=TRIALS):
    shares, *chances = np.array(population).T
    terms = check_options(eps=0.1, max_drop=max_drop, checks=["clean", "adversarial"]).terms
    rng = np.random.default_rng(0)
    subjects = [ModelUnderTest(name, "fp32", None, None) for name in ("reference", "candidate")]

    def audit():
        scores = np.empty((2, 0))

        def grow(size):
            nonlocal scores
            kinds = rng.choice(len(shares), size - scores.shape[1], p=shares)
            scores = np.hstack([scores, [rng.binomial(SCORING_PATHS, p[kinds]) / SCORING_PATHS for p in chances]])
            return list(map(results, scores))  # The other checks lose nothing, which is the case most likely to pass.

        found = compare(subjects, grow, terms, planned_sizes(10_000, samples), ClassList("ab", np.arange(2), 10_000))
        return found.judgements[subjects[1]].verdict

    return np.mean([audit() == "pass" for _ in range(trials)])


@pytest.mark.parametrize(("population", "samples"), CASES)
def test_a_drop_at_the_limit_passes_at_most_5_percent_of_the_time(population, samples):
    shares, reference, candidate = np.array(POPULATIONS[population]).T
    assert shares @ (reference - candidate) == pytest.approx(0.02)
    rate = pass_rate(POPULATIONS[population], samples, 2)
    print(f"\n{population}, {samples or 'a growing sample of'} images: {rate:.2%} of {TRIALS} audits passed")
    assert rate * TRIALS <= MOST_PASSES


def test_it_seldom_passes_against_a_random_reference_either():
    """Its scores take many values, which makes each bound slow, so it gets fewer trials."""
    assert 300 * pass_rate(POPULATIONS["random reference"], 1000, 2, trials=300) <= stats.binom.ppf(0.99, 300, 0.05)


def test_the_simulation_would_catch_a_rate_of_8_percent(monkeypatch):
    assert stats.binom.sf(MOST_PASSES, TRIALS, 0.08) > 0.98
    monkeypatch.setattr(comparing, "ALPHA", 0.1)  # This many images then pass with one lost, as 8.9% of samples do.
    assert MOST_PASSES < TRIALS * pass_rate(POPULATIONS["losses only"], 200, 2) < 0.11 * TRIALS


def test_a_drop_well_within_the_limit_does_pass():
    assert pass_rate(POPULATIONS["losses only"], None, 4, trials=60) > 0.95


@pytest.mark.parametrize(("lost", "gained"), [(0.013, 0), (0.03, 0.02), (0.05, 0.045)])
def test_the_sample_that_an_inconclusive_audit_suggests_is_about_the_smallest_that_passes(lost, gained):
    def drop(images):
        differences = np.zeros(images)
        differences[: round(lost * images)], differences[images - round(gained * images) :] = 1, -1
        return paired_drop(differences == 1, differences == -1)

    needed = likely_enough(400, [drop(400)], 0.02)
    assert drop(needed // 2).upper > 0.02 >= drop(needed * 5 // 4).upper
    assert likely_enough(400, [drop(400)], lost - gained) is None
