from fractions import Fraction
from math import comb

import numpy as np
import pandas as pd
import pytest

from benchmarks.report.estimates import Simulation, simulated
from benchmarks.report.falls import Scenario, as_visits, measure
from retain_grpo.runs.falls import SHAPES, search_falls


def falls_of(*histories, n=8):
    rows = [(prompt, n, right) for prompt, history in enumerate(histories) for right in history]
    return search_falls(pd.DataFrame(rows, columns=["prompt", "count", "successes"]), len(histories))


@pytest.mark.parametrize(
    ("history", "verdict"),
    [
        ([8, 8, 7, 8, 8, 0], "late"),
        ([0, 0, 0, 0, 8, 8, 8, 0], "late"),  # no lower than it began
        ([8, 8, 0, 0, 8, 8, 8, 0, 0, 0], "sudden"),  # it recovered once, and then did not
        ([8, 8, 8, 1, 0, 1], "sudden"),
        ([8, 8, 7, 6, 5, 4, 3, 2, 1, 1], "gradual"),
        ([8, 8, 8, 0, 0, 8], "recovered"),
        ([8, 8, 8, 8, 0, 8, 8, 8], "recovered"),
        ([8, 7, 8, 8, 7, 6], None),
        ([3, 4, 8, 3, 4, 3], None),  # one lucky visit
        ([0, 2, 4, 6, 8, 8], None),
    ],
)
def test_verdicts(history, verdict):
    falls = falls_of(history)
    assert (SHAPES[falls.shape[0]] if falls.forgotten[0] else "recovered" if falls.recovered[0] else None) == verdict


def test_the_p_value_is_fishers_times_the_comparisons_tried():
    # With three visits: 1 against 2 and 3, and 1 and 2 against 3, share half of the budget. So each is charged 4 times.
    falls = falls_of([8, 7, 0], [8, 1])
    assert falls.p_value[0] == pytest.approx(4 * Fraction(comb(9, 8), comb(24, 8)))
    assert falls.p_value[1] == pytest.approx(Fraction(comb(8, 1), comb(16, 9)))
    assert [edge[0] for edge in (*falls.high, *falls.low)] == [0, 2, 2, 3]


def test_too_few_samples_are_told_from_no_fall():
    falls = falls_of([], [1], [1, 0], [1] * 6, [1] * 30, n=1)
    assert falls.too_few.tolist() == [True, True, True, True, False]
    assert falls.too_few_if_late.all() and not falls.forgotten.any()
    assert not falls_of([8] * 6).too_few_if_late.any()


def test_nine_in_ten_late_collapses_are_found():
    result = measure(Scenario("", [0.95] * 5 + [0], changed=100, prompts=10_000), seeds=[200])
    assert result["found"] >= 90 and result["false"] <= 5


@pytest.mark.parametrize("simulation", [Simulation(4, 8, 1000, learn=True), Simulation(2, 8, 1000, uneven=True)])
def test_partial_falls_among_17_000_prompts_are_estimated_within_30_percent(simulation):
    (run,) = simulated(simulation, seeds=[0])["seeds"]
    # An uneven run has both visits of 64% of its prompts.
    assert run["fallen"] == (pytest.approx(640, abs=50) if simulation.uneven else 1000)
    low, high = run["estimated_fallen_interval"]
    assert run["estimated_fallen"] == pytest.approx(run["fallen"], rel=0.3) and 0 < low <= run["fallen"] <= high


@pytest.mark.parametrize(("visits", "n"), [(2, 64), (6, 8), (25, 8), (60, 1)])
@pytest.mark.parametrize("learning", [0, 0.1])
def test_p_values_hold_when_no_rate_falls(visits, n, learning):
    rng = np.random.default_rng(visits)
    rates = rng.uniform(0.2, 0.8, (1500, 1)) + np.linspace(0, learning, visits)
    falls = search_falls(as_visits(rng.binomial(n, rates), n), len(rates))
    assert (falls.p_value <= 0.1).mean() <= 0.1 and (falls.p_value <= 0.01).mean() <= 0.01
    assert falls.forgotten.sum() + falls.recovered.sum() <= 1
