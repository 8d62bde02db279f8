"""The whole decision procedure, simulated with the true drop exactly at the limit.

`EDGEPROOF_TRIALS=2000 pytest -s tests/audit/test_false_pass.py` prints the rates from a longer run.
"""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from edgeproof.audit.compare import compare
from edgeproof.audit.options import check_options
from edgeproof.audit.sampling import planned_sizes
from edgeproof.audit.subject import SCORING_PATHS, Subject

TRIALS = int(os.environ.get("EDGEPROOF_TRIALS", 60))

# Kinds of image: their share, and the chance that the reference and the candidate are right on one.
POPULATIONS = {
    "losses only": [(0.7, 1, 1), (0.28, 0, 0), (0.02, 1, 0)],
    "losses and gains": [(0.7, 1, 1), (0.24, 0, 0), (0.04, 1, 0), (0.02, 0, 1)],
    "random reference": [(0.7, 1, 1), (0.2, 0, 0), (0.06, 0.6, 0), (0.04, 0.6, 1)],
}


def pass_rate(population, samples, max_drop):
    shares, *chances = np.array(population).T
    terms, rng = check_options(eps=0.1, max_drop=max_drop).terms, np.random.default_rng(0)
    subjects = [Subject(name, "fp32", SimpleNamespace(classes=10), None) for name in ("reference", "candidate")]

    def audit():
        taken = 0

        def grow(size):
            nonlocal taken
            kinds, taken = rng.choice(len(shares), size - taken, p=shares), size
            scores = [rng.binomial(SCORING_PATHS, chance[kinds]) / SCORING_PATHS for chance in chances]
            # The other checks lose nothing, which is the case most likely to pass.
            yield [dict.fromkeys(terms.checks, np.ones(len(kinds))) | {"adversarial": own} for own in scores]

        return compare(subjects, grow, terms, planned_sizes(10_000, samples)).judgements[subjects[1]].verdict

    return np.mean([audit() == "pass" for _ in range(TRIALS)])


@pytest.mark.parametrize("samples", [50, 200, 1000, 10_000, None])
@pytest.mark.parametrize("population", POPULATIONS)
def test_a_drop_at_the_limit_passes_at_most_5_percent_of_the_time(population, samples):
    shares, reference, candidate = np.array(POPULATIONS[population]).T
    assert shares @ (reference - candidate) == pytest.approx(0.02)
    rate = pass_rate(POPULATIONS[population], samples, 2)
    print(f"\n{population}, {samples or 'a growing sample of'} images: {rate:.2%} of {TRIALS} audits passed")
    assert rate * TRIALS <= stats.binom.ppf(0.99, TRIALS, 0.05)


def test_a_drop_well_within_the_limit_does_pass():
    assert pass_rate(POPULATIONS["losses only"], None, 4) > 0.95
