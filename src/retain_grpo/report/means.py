"""Whether the mean pass rate of some prompts fell or rose. It sees a broad change that no one prompt can show."""

import numpy as np
import pandas as pd
from scipy import stats

from retain_grpo.runs.findings import Findings
from retain_grpo.runs.prompt_set import PromptSet

# The first is strict, since a steady run should be told of no fall. Each is shared among the sources of a set.
_P_OF_A_CHANGE = 0.001
_P_OF_A_HINT = 0.05
_FEWEST_PROMPTS = 10
_PLACES = 9  # among a prompt's earlier visits, evenly from its first to its next to last
_LEAST_FALL = 0.02
_LEAST_FROM_PEAK = 0.05
_RATES = ["first_pass_rate", "last_pass_rate"]
_UNCHANGED = dict.fromkeys(("pass_rate_fell", "pass_rate_may_have_fallen", "pass_rate_rose"), False)


def mean_rates(findings: Findings, rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The mean pass rates of some `rows` of `findings.table`, and how they changed, for each value of `by`.

    Student's paired test compares the prompts' latest visits with their first. A mean that rose and then fell may end
    where it began, so the other earlier visits are tested too. `peak_pass_rate` is the highest of those, where the fall
    from it stands out and is over twice that from the first. Otherwise it is NaN.
    """
    untested = rows.groupby(by)[_RATES].mean().assign(revisited=0, peak_pass_rate=np.nan, **_UNCHANGED)
    # A prompt with one visit would stand in both means, and hide part of the change.
    compared = rows.loc[rows.change.notna(), by]
    if compared.empty:
        return untested
    # Single visits show a late collapse, which a stretch would blur. Stretches show a small source's lasting change.
    visits = _Changes(findings.prompts, compared)
    were_joined = len(findings.stretches.visits) < len(findings.prompts.visits)
    stretches = _Changes(findings.stretches, compared) if were_joined else visits
    from_first = visits.fall[0]
    fell = (visits.are_falls(_P_OF_A_CHANGE)[0] | stretches.are_falls(_P_OF_A_CHANGE)[0]) & (from_first >= _LEAST_FALL)

    def from_peak(p_value: float) -> pd.Series:
        deepest = visits.fall.where(visits.are_falls(p_value / _PLACES)).max(axis=1)
        return deepest.where((deepest >= _LEAST_FROM_PEAK) & (deepest > 2 * from_first))

    sure_peak = from_peak(_P_OF_A_CHANGE)
    peak = sure_peak.fillna(from_peak(_P_OF_A_HINT).mask(fell))
    rose = (visits.are_rises(_P_OF_A_CHANGE) | stretches.are_rises(_P_OF_A_CHANGE)) & (from_first < 0)
    columns = {
        "first_pass_rate": visits.first,
        "last_pass_rate": visits.last,
        "revisited": visits.prompts,
        "peak_pass_rate": visits.last + peak,
        "pass_rate_fell": fell | sure_peak.notna(),
        "pass_rate_may_have_fallen": visits.are_falls(_P_OF_A_HINT)[0] | peak.notna(),
        "pass_rate_rose": rose & peak.isna(),
    }
    tested = pd.DataFrame(columns)
    return pd.concat([tested, untested.drop(tested.index)]) if len(tested) < len(untested) else tested


class _Changes:
    """The mean pass rates of groups of prompts. `fall` is (groups, _PLACES): from each earlier visit to the latest."""

    def __init__(self, prompts: PromptSet, names: pd.DataFrame) -> None:
        """`names` has the group of each prompt in its index. All of those have two visits or more."""
        first = prompts.first[names.index]
        length = prompts.length[names.index]
        places = first[:, None] + np.outer(length - 2, np.linspace(0, 1, _PLACES)).round().astype(np.int64)
        right, count = (prompts.visits[name].to_numpy() for name in ("successes", "count"))
        earlier = pd.DataFrame(right[places] / count[places], index=names.index)
        latest = pd.Series(right[first + length - 1] / count[first + length - 1], index=names.index)

        groups = [names[name] for name in names]
        falls = earlier.sub(latest, axis=0).groupby(groups)
        self.first = earlier[0].groupby(groups).mean()
        self.last = latest.groupby(groups).mean()
        self.prompts = falls.size()
        self.fall = falls.mean()
        self._error = falls.sem()

    def are_falls(self, p_value: float) -> pd.DataFrame:
        return self.fall > self._margin(p_value)

    def are_rises(self, p_value: float) -> pd.Series:
        """From the first visits."""
        return -self.fall[0] > self._margin(p_value)[0]

    def _margin(self, p_value: float) -> pd.DataFrame:
        is_tested = self.prompts >= _FEWEST_PROMPTS
        t = stats.t.isf(p_value / max(1, is_tested.sum()), self.prompts - 1)
        return self._error.mul(t, axis=0).where(is_tested, axis=0)
