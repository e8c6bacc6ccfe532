"""Whether the mean pass rate of some prompts fell or rose. It sees a broad change that no one prompt can show."""

import numpy as np
import pandas as pd
from scipy import stats

from retain_grpo.runs.findings import Findings

# Strict, since every source of every set is tested, and a steady run should be told of no fall.
_P_VALUE = 0.001
_FEWEST_PROMPTS = 10
_PLACES = 9  # among a prompt's earlier visits, evenly from its first to its next to last
_LEAST_FROM_PEAK = 0.05
_RATES = ["first_pass_rate", "last_pass_rate"]


def mean_rates(findings: Findings, rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The mean pass rates of some `rows` of `findings.table`, and how they changed, for each value of `by`.

    Student's paired test compares the prompts' latest visits with their first. A mean that rose and then fell may end
    where it began, so the other earlier visits are tested too, with the p-value shared among them. `peak_pass_rate` is
    the highest of those, where the fall from it is significant and over twice that from the first. Otherwise it is NaN.
    """
    untested = rows.groupby(by)[_RATES].mean()
    untested = untested.assign(revisited=0, peak_pass_rate=np.nan, pass_rate_fell=False, pass_rate_rose=False)
    # A prompt with one visit would stand in both means, and hide part of the change.
    compared = rows[rows.change.notna()]
    if compared.empty:
        return untested
    groups = [compared[name] for name in by]
    earlier = _earlier_rates(findings, compared.index)
    falls = earlier.sub(compared.last_pass_rate, axis=0).groupby(groups)
    fall = falls.mean()
    error = falls.sem()
    prompts = falls.size()

    def margin(p_value: float) -> pd.DataFrame:
        return error.mul(stats.t.isf(p_value, prompts - 1), axis=0).where(prompts >= _FEWEST_PROMPTS, axis=0)

    from_first = fall[0]
    from_peak = fall.where(fall > margin(_P_VALUE / _PLACES)).max(axis=1)
    has_peak = (from_peak >= _LEAST_FROM_PEAK) & (from_peak > 2 * from_first)
    rates = compared.groupby(by)[_RATES].mean()
    tested = rates.assign(
        revisited=prompts,
        peak_pass_rate=(rates.last_pass_rate + from_peak).where(has_peak),
        pass_rate_fell=(from_first > margin(_P_VALUE)[0]) | has_peak,
        pass_rate_rose=(-from_first > margin(_P_VALUE)[0]) & ~has_peak,
    )
    return pd.concat([tested, untested.drop(tested.index)]) if len(tested) < len(untested) else tested


def _earlier_rates(findings: Findings, prompts: pd.Index) -> pd.DataFrame:
    """The pass rates of some prompts at their earlier visits, as (prompts, _PLACES). Each has two visits or more."""
    stretches = findings.stretches
    places = np.outer(stretches.length[prompts] - 2, np.linspace(0, 1, _PLACES)).round().astype(np.int64)
    rows = stretches.first[prompts][:, None] + places
    visits = stretches.visits
    return pd.DataFrame(visits.successes.to_numpy()[rows] / visits["count"].to_numpy()[rows], index=prompts)
