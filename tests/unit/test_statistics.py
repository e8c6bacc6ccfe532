import numpy as np
import pytest
from scipy import stats

from retain_grpo.evaluation.metrics import majority
from retain_grpo.runs.forgetting import find_falls
from retain_grpo.util.intervals import rate_interval


def test_majority_splits_ties_and_ignores_abstentions():
    assert [majority(votes, 4) for votes in ([0, 0, 1, 3], [0, 0, 1, 1], [0, 1, 1, 3], [0, None, None, None])] == [
        1,
        0.5,
        0,
        1,
    ]
    assert majority([0, 1, 1], 2) == pytest.approx(1 / 3)


@pytest.mark.parametrize("mean", [0.05, 0.5])
def test_the_interval_covers_the_truth_on_30_problems(mean):
    rng = np.random.default_rng(0)
    intervals = [rate_interval(rng.binomial(8, rng.beta(mean, 1 - mean, 30)) / 8) for _ in range(500)]
    assert np.mean([low <= mean <= high for low, high in intervals]) > 0.94
    assert rate_interval([1] * 3 + [0] * 27) == pytest.approx(stats.binomtest(3, 30).proportion_ci(method="wilson"))


def test_p_values_are_fishers():
    falls = find_falls(*np.array([[8, 8, 16, 3], [8, 2, 8, 6]]).T)
    tables = ([[8, 0], [3, 13]], [[2, 6], [6, 2]])
    assert falls.p_value == pytest.approx([stats.fisher_exact(table, "greater").pvalue for table in tables])


def test_noise_is_not_forgetting_and_real_falls_are_found():
    rng, n = np.random.default_rng(0), np.full(2000, 16)
    chance = rng.beta(2, 1, 2000)
    chance[:40] = 0.95
    before, after = rng.binomial(16, chance, (2, 2000))
    unchanged = find_falls(n, before, n, after)
    assert not unchanged.significant.any()
    assert unchanged.raw == pytest.approx(unchanged.raw_by_noise, rel=0.1) and unchanged.raw > 500
    after[:40] = rng.binomial(16, 0.1, 40)
    found = find_falls(n, before, n, after).significant
    assert found[:40].sum() >= 36 and found[40:].sum() <= 2
