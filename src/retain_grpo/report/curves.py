"""A run's figures step by step, as JSON values. A curve is a list that runs beside `steps`, with None for a gap."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from retain_grpo.runs.findings import Findings
from retain_grpo.runs.prompt_set import PromptSet
from retain_grpo.runs.recorded import Recorded
from retain_grpo.util.types import Bools, Floats, Ints

MAX_POINTS = 300
MAX_SOURCES = 12
_MAP_BANDS = 80
_MAP_VISITS = 60

Curve = list[float | None]


@dataclass(frozen=True)
class _Axis:
    """The steps that are drawn. Each stands for itself and the undrawn ones before it."""

    steps: Ints

    @classmethod
    def of(cls, steps: pd.Series) -> "_Axis":
        every = np.sort(steps.unique())
        return cls(every[np.linspace(0, len(every) - 1, min(len(every), MAX_POINTS)).round().astype(int)])

    def sums(self, steps: ArrayLike, values: ArrayLike) -> Floats:
        """The sum of the values that fall to each drawn step."""
        points = np.searchsorted(self.steps, steps).clip(max=len(self.steps) - 1)
        return np.bincount(points, values, len(self.steps)).astype(np.float64)

    def latest_mean(self, rows: pd.DataFrame, values: ArrayLike) -> Floats:
        """The mean, over the prompts seen so far, of each one's latest value. `rows` is ordered by prompt."""
        value = np.asarray(values, dtype=np.float64)
        is_first = _is_first(rows)
        change = np.where(is_first, value, np.diff(value, prepend=0))
        return _ratio(self.sums(rows.step, change).cumsum(), self.sums(rows.step, is_first).cumsum())


def curves_of(prompts: PromptSet, recorded: Recorded | None) -> dict[str, Any]:
    """The curves of a set of prompts, with their `steps`, and those of each source under `sources`.

    `recorded` adds the bank's figures, slip and rests. Prompts never trained on stand only under `sources`.
    """
    visits = prompts.visits
    axis = _Axis.of(visits.step if recorded is None else recorded.bank.step)
    is_trained = prompts.prompts.trained.to_numpy()
    trained = _of_prompts(visits, is_trained)
    groups = groups_of(trained)
    group_count = axis.sums(trained.step, groups)
    equal = groups & trained.get("equal_rewards", False)
    curves = {
        "pass_rate": axis.latest_mean(trained, trained.successes / trained["count"]),
        "batch_pass_rate": _ratio(
            axis.sums(trained.step, trained.successes), axis.sums(trained.step, trained["count"])
        ),
        "all_right": _ratio(axis.sums(trained.step, equal & (trained.successes == trained["count"])), group_count),
        "all_wrong": _ratio(axis.sums(trained.step, equal & (trained.successes == 0)), group_count),
        "rollouts": axis.sums(visits.step, visits["count"]).cumsum(),
    }
    if recorded is not None:
        bank = _of_prompts(recorded.bank, is_trained)
        seen = axis.sums(bank.step, _is_first(bank)).cumsum()
        curves["bank_mean"] = axis.latest_mean(bank, bank.mu)
        curves["mastered_share"] = axis.latest_mean(bank, bank.mastered) * seen / max(1, is_trained.sum())
        curves["rollouts_saved"] = axis.sums(recorded.rests.step, recorded.rests.rollouts).cumsum()
    return {
        "steps": axis.steps.tolist(),
        **{name: _curve(values) for name, values in curves.items()},
        "sources": list(_source_curves(prompts, recorded, axis)),
    }


def first_to_latest(findings: Findings, members: Bools) -> tuple[list[int], Curve]:
    """The steps at which some prompts were visited, and their mean pass rate, from their first visits to their latest.

    Until its second visit a prompt counts with its first, even before that. So the curve is always of the same prompts,
    and runs between the two rates that a verdict gives.
    """
    visits = _of_prompts(findings.prompts.visits, members)
    rate = (visits.successes / visits["count"]).to_numpy()
    is_first = _is_first(visits)
    change = np.where(is_first, 0, np.diff(rate, prepend=0))
    axis = _Axis.of(visits.step)
    return axis.steps.tolist(), _curve(rate[is_first].mean() + axis.sums(visits.step, change).cumsum() / is_first.sum())


def groups_of(visits: pd.DataFrame) -> pd.Series:
    """Which visits can be judged for signal: those of several rollouts, where the files show their rewards."""
    return (visits["count"] > 1) & ("equal_rewards" in visits)


def source_groups(prompts: PromptSet) -> dict[tuple[str, bool], Ints]:
    """The prompts of each (source, protected), with the protected first and then the largest."""
    groups = prompts.prompts.groupby(["source", "protected"]).indices
    return {name: groups[name] for name in sorted(groups, key=lambda name: (not name[1], -len(groups[name]), name[0]))}


def stage_starts(prompts: PromptSet) -> list[int]:
    """The steps at which a run seems to move on to other data. No file records that.

    After steps with next to no new prompts, half are new, or a quarter with a new source among them. Or else all
    sources so far give way to others.
    """
    visits = _of_prompts(prompts.visits, prompts.prompts.trained.to_numpy())
    new_share = pd.Series(_is_first(visits)).groupby(visits.step.to_numpy()).mean()
    settled = new_share.rolling(3, min_periods=1).max().shift() <= 0.1
    sources = pd.factorize(prompts.prompts.source)[0][visits.prompt]
    spans = visits.step.groupby(sources).agg(["min", "max"]).sort_values("min")
    enough = np.where(new_share.index.isin(spans["min"]), 0.25, 0.5)
    starts = set(new_share.index[settled & (new_share >= enough)])

    follows_all_earlier = spans["min"] > spans["max"].cummax().shift()
    lasts = spans["max"] > spans["min"]
    starts |= set(spans["min"][follows_all_earlier & lasts])
    return sorted(map(int, starts))


def mapped_visits(prompts: PromptSet) -> int:
    """The length of the heat map's axis: the most visits of any prompt, but for a few that had far more than the rest.

    A prompt that stands in the data three times is visited three times an epoch.
    """
    length = prompts.length
    usual = np.quantile(length.repeat(length), 0.75)  # of the visits, so that many prompts with one do not decide it
    return int(length[length < 1.5 * usual].max())


def heat_map(prompts: PromptSet) -> list[Curve]:
    """Pass rates as (bands of prompts, bands of visits), hardest first. More than `mapped_visits` are squeezed in."""
    visits = prompts.visits
    prompt = visits.prompt.to_numpy()
    rate = (visits.successes / visits["count"]).to_numpy()
    visited = int((prompts.length > 0).sum())
    rank = _ratio(np.bincount(prompt, rate, len(prompts.length)), prompts.length).argsort(kind="stable").argsort()
    longest = mapped_visits(prompts)
    bands = min(_MAP_BANDS, visited)
    columns = min(_MAP_VISITS, longest)
    cell = (np.arange(len(prompt)) - prompts.first[prompt]) * columns // prompts.length.clip(min=longest)[prompt]
    cell += (rank * bands // visited * columns)[prompt]
    means = _ratio(np.bincount(cell, rate, bands * columns), np.bincount(cell, minlength=bands * columns))
    return [_curve(band, digits=2) for band in means.reshape(bands, columns)]


def _source_curves(prompts: PromptSet, recorded: Recorded | None, axis: _Axis) -> Iterator[dict[str, Any]]:
    for (source, protected), members in list(source_groups(prompts).items())[:MAX_SOURCES]:
        is_member = np.isin(np.arange(len(prompts.prompts)), members)
        visits = _of_prompts(prompts.visits, is_member)
        rate = axis.latest_mean(visits, visits.successes / visits["count"])
        # Between a source's visits nothing is known, and a flat line would say that nothing was lost.
        rate[axis.sums(visits.step, visits["count"]) == 0] = np.nan
        curves = {"source": source, "protected": bool(protected), "pass_rate": _curve(rate)}
        if recorded is not None and len(slips := _of_prompts(recorded.slips, is_member)):
            drawn = axis.sums(slips.step, np.ones(len(slips)))
            curves["slip"] = _curve(_ratio(axis.sums(slips.step, slips.slip), drawn))
        yield curves


def _of_prompts(rows: pd.DataFrame, wanted: Bools) -> pd.DataFrame:
    return rows if wanted.all() else rows[wanted[rows.prompt.to_numpy()]]


def _is_first(rows: pd.DataFrame) -> Bools:
    return np.diff(rows.prompt.to_numpy(), prepend=-1) != 0


def _ratio(part: ArrayLike, whole: ArrayLike) -> Floats:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(part, whole)


def _curve(values: Floats, digits: int = 5) -> Curve:
    return [round(value, digits) if np.isfinite(value) else None for value in values.tolist()]
