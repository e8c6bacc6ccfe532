"""Runs grouped by method and learning rate, and the comparisons between such groups."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retain_grpo.bench.common.results import label
from retain_grpo.bench.common.summary import Run


@dataclass(frozen=True)
class Arm:
    """One method at one `n` and one rate, with a run for each seed."""

    method: str
    n: int
    lr: float
    runs: dict[int, Run]  # by seed

    @property
    def label(self) -> str:
        return label(self.method, self.n)

    def has(self, figure: str) -> bool:
        return all(figure in run for run in self.runs.values())

    def mean(self, figure: str) -> float:
        return float(np.mean([run[figure] for run in self.runs.values()]))

    @property
    def lapse_rate(self) -> float:
        """Lapses per mastered prompt, pooled over the seeds."""
        return self.mean("lapsed") / (self.mean("mastered") or 1)

    def pairs(self, baseline: "Arm") -> list[tuple[Run, Run]]:
        """This arm's run and the baseline's, for each seed that both have."""
        return [(run, baseline.runs[seed]) for seed, run in self.runs.items() if seed in baseline.runs]

    def gains(self, baseline: "Arm", figure: str) -> list[float]:
        return [run[figure] - rival[figure] for run, rival in self.pairs(baseline)]

    def gains_at_equal_time(self, baseline: "Arm") -> list[float]:
        """In pass@1, when the faster run of each pair ends. The slower one's is read off its curve."""

        def pass_rate_at(seconds: float, run: Run) -> float:
            return float(np.interp(seconds, run["curves"]["seconds"], run["curves"]["pass_at_1"]))

        gains = []
        for run, rival in self.pairs(baseline):
            seconds = min(run["seconds"], rival["seconds"])
            gains.append(pass_rate_at(seconds, run) - pass_rate_at(seconds, rival))
        return gains

    def shares_to_match(self, baseline: "Arm", cost: str) -> list[float]:
        """What each run had spent when it reached the baseline's final pass@1, over all that the baseline spent.

        `cost` is a curve: rollouts, trained_tokens or seconds. A run that never got there has an infinite share.
        """
        return [_cost_to_reach(rival["pass_at_1"], run, cost) / rival[cost] for run, rival in self.pairs(baseline)]


def _cost_to_reach(pass_rate: float, run: Run, cost: str) -> float:
    """At the first measurement that is as high, so the figure errs against the run by up to an epoch."""
    curve = zip(run["curves"][cost], run["curves"]["pass_at_1"], strict=True)
    return next((spent for spent, reached in curve if reached >= pass_rate), np.inf)


def arms_of(runs: Sequence[Run]) -> list[Arm]:
    """In the order in which methods first appear, and by rate within a method."""
    grouped: dict[tuple[str, int], dict[float, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        grouped[run["method"], run["n"]][run["lr"]][run["seed"]] = run
    return [Arm(method, n, lr, by_rate[lr]) for (method, n), by_rate in grouped.items() for lr in sorted(by_rate)]


def by_label(arms: Sequence[Arm]) -> dict[str, list[Arm]]:
    grouped = defaultdict(list)
    for arm in arms:
        grouped[arm.label].append(arm)
    return dict(grouped)


def most_accurate(arms: Sequence[Arm]) -> Arm:
    return max(arms, key=lambda arm: arm.mean("pass_at_1"))


def default_baseline(arms: Sequence[Arm]) -> Arm:
    """`grpo` at its most accurate rate, or else the first method at its own."""
    grouped = by_label(arms)
    return most_accurate(grouped.get("grpo", grouped[arms[0].label]))
