"""The results of the benchmark `stages` as tables. The terminal and the docs both show these."""

from collections.abc import Callable

import numpy as np

from benchmarks.common.arms import Arm, Column, arms_of, baseline_of, gain_in, mean_of, points, table_of
from benchmarks.common.problems import LAPSED_AT, MASTERED_AT
from benchmarks.common.results import Record
from retain_grpo.util.table import Table


def stage_arms(results: Record, pair: str) -> list[Arm]:
    """The stage-2 runs of one pair. Each record gains `before`, the record of its stage 1."""
    first_stages = {stage["seed"]: stage for stage in results["first_stages"] if stage["pair"] == pair}
    return arms_of([run | {"before": first_stages[run["seed"]]} for run in results["runs"] if run["pair"] == pair])


def _rate(prompts: str) -> Callable[[Record], float]:
    """The mean pass rate at a stage's end. `prompts` is a key of a record's `pass_rates`."""
    return lambda run: float(np.mean(run["pass_rates"][prompts]))


def _change(prompts: str, title: str = "Change") -> Column:
    rate = _rate(prompts)
    return title, lambda arm, _: points(arm.values(lambda run: rate(run) - rate(run["before"])))


def _lost(arm: Arm, _baseline: Arm) -> str:
    """Stage 1's prompts that were mastered when it ended, and those of them that stage 2 lost, over all seeds."""
    before = np.array([run["before"]["pass_rates"]["first"] for run in arm.runs.values()])
    after = np.array([run["pass_rates"]["first"] for run in arm.runs.values()])
    mastered = before >= MASTERED_AT
    return f"{(after[mastered] <= LAPSED_AT).sum()} of {mastered.sum()}"


def outcome_table(results: Record, pair: str) -> Table:
    """A change is from the start of stage 2. A gain is over `grpo`, or else the first method. Both pair by seed."""
    arms = stage_arms(results, pair)
    columns = [
        mean_of("Stage 1", _rate("first")),
        _change("first"),
        mean_of("Held out", _rate("first_held_out")),
        _change("first_held_out"),
        ("Lost", _lost),
        mean_of("Stage 2", _rate("second")),
        gain_in(_rate("second")),
        mean_of("Held out", _rate("second_held_out")),
        gain_in(_rate("second_held_out")),
    ]
    return table_of(arms, baseline_of(arms, _rate("second")), columns)


def _gain_at_equal(cost: str, prompts: str, title: str) -> Column:
    """Stage 2's pass rate, read off the curve where an arm had spent what the baseline spent in all."""

    def cell(arm: Arm, baseline: Arm) -> str:
        gains = []
        for run, rival in arm.pairs(baseline):
            if run is rival:
                return ""
            spent, rates = zip(*((point[cost], point[prompts]) for point in run["curve"]), strict=True)
            gains.append(np.interp(rival["curve"][-1][cost], spent, rates) - rival["curve"][-1][prompts])
        return points(gains)

    return title, cell


def _relative_compute(arm: Arm, baseline: Arm) -> str:
    return f"{arm.mean(_cost('compute')) / baseline.mean(_cost('compute')):.2f}"


def _cost(name: str) -> Callable[[Record], float]:
    return lambda run: run["costs"][name]


def cost_table(results: Record, pair: str) -> Table:
    """What stage 2 cost, as means over the seeds, and its gain over the baseline at the baseline's cost."""
    arms = stage_arms(results, pair)
    counts = {
        "Protecting rollouts": "protecting_rollouts",
        "Trained tokens": "trained_tokens",
        "Of them replayed": "replayed_tokens",
        "Scored tokens": "scored_tokens",
    }
    columns = [
        *(mean_of(title, _cost(name), ",.0f", scale=1) for title, name in counts.items()),
        ("Cost over GRPO's", _relative_compute),
        _gain_at_equal("rollouts", "second", "Gain at equal rollouts"),
        _gain_at_equal("compute", "second_held_out", "Held-out gain at equal cost"),
    ]
    return table_of(arms, baseline_of(arms, _rate("second")), columns)


def brief_table(results: Record, pair: str) -> Table:
    """The columns of the other two that decide between the remedies."""
    arms = stage_arms(results, pair)
    columns = [
        _change("first", "Stage 1's change"),
        _change("first_held_out", "Held out"),
        gain_in(_rate("second_held_out"), "Stage 2's held-out gain"),
        ("Cost", _relative_compute),
        _gain_at_equal("compute", "second_held_out", "At equal cost"),
    ]
    return table_of(arms, baseline_of(arms, _rate("second")), columns)
