"""Runs grouped into arms, one for each method and setting, and the tables that compare arms seed by seed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.common.recipe import DEFAULT_N, name_with_n
from benchmarks.common.results import Record
from retain_grpo.util.intervals import margin_of_error
from retain_grpo.util.table import Table
from retain_grpo.util.types import Floats

Figure = str | Callable[[Record], float]  # a key of a run's record, or a function of the record


@dataclass(frozen=True)
class Arm:
    """One method with one choice of settings and one learning rate, with a run for each seed."""

    label: str
    lr: float  # 0 where the runs do not record one, since all arms share it
    runs: dict[int, Record]  # by seed

    def has(self, figure: Figure) -> bool:
        return callable(figure) or all(run.get(figure) is not None for run in self.runs.values())

    def values(self, figure: Figure) -> Floats:
        """(seeds,)"""
        return np.array([_value(run, figure) for run in self.runs.values()])

    def mean(self, figure: Figure) -> float:
        return float(self.values(figure).mean())

    def pairs(self, baseline: "Arm") -> list[tuple[Record, Record]]:
        """This arm's run and the baseline's, for each seed that both have, in the seeds' order."""
        return [(run, baseline.runs[seed]) for seed, run in sorted(self.runs.items()) if seed in baseline.runs]

    def gains(self, baseline: "Arm", figure: Figure) -> list[float]:
        return [_value(run, figure) - _value(rival, figure) for run, rival in self.pairs(baseline)]


def _value(run: Record, figure: Figure) -> float:
    return figure(run) if callable(figure) else run[figure]


def arms_of(runs: Sequence[Record]) -> list[Arm]:
    """In the order in which methods first appear, and by rate within a method.

    A label is the method's name, with those of its settings that differ among these runs.
    """
    settings_of_method = defaultdict(list)
    for run in runs:
        settings_of_method[run["method"]].append(run["settings"])
    grouped: dict[str, dict[float, dict[int, Record]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        differing = []
        for key, value in run["settings"].items():
            if any((key, value) not in other.items() for other in settings_of_method[run["method"]]):
                differing.append(f"{key}={value}")
        method = f"{run['method']}:{','.join(differing)}" if differing else run["method"]
        grouped[name_with_n(method, run.get("n", DEFAULT_N))][run.get("lr", 0.0)][run["seed"]] = run
    return [Arm(label, lr, by_rate[lr]) for label, by_rate in grouped.items() for lr in sorted(by_rate)]


def by_label(arms: Sequence[Arm]) -> dict[str, list[Arm]]:
    """Each method's arms, by rate."""
    grouped = defaultdict(list)
    for arm in arms:
        grouped[arm.label].append(arm)
    return dict(grouped)


def baseline_of(arms: Sequence[Arm], figure: Figure) -> Arm:
    """`grpo`, or else the first method, at the rate where its `figure` is highest."""
    grouped = by_label(arms)
    return max(grouped.get("grpo", grouped[arms[0].label]), key=lambda arm: arm.mean(figure))


def points(differences: Sequence[float] | Floats) -> str:
    """A mean difference in percentage points, with the half-width of its 95% interval."""
    margin = margin_of_error(differences)
    return f"{100 * np.mean(differences):+.1f}" + ("" if margin is None else f" ± {100 * margin:.1f}")


# A column of a table: its title, and what makes its cell from an arm and the baseline.
Column = tuple[str, Callable[[Arm, Arm], str]]


def mean_of(title: str, figure: Figure, style: str = ".1f", scale: float = 100) -> Column:
    """A figure's mean over the seeds, by default as a percentage."""
    return title, lambda arm, _: f"{scale * arm.mean(figure):{style}}" if arm.has(figure) else ""


def gain_in(figure: Figure, title: str = "Gain") -> Column:
    """A figure's gain over the baseline, paired by seed."""

    def cell(arm: Arm, baseline: Arm) -> str:
        comparable = arm is not baseline and arm.has(figure) and baseline.has(figure) and arm.pairs(baseline)
        return points(arm.gains(baseline, figure)) if comparable else ""

    return title, cell


def table_of(arms: Sequence[Arm], baseline: Arm, columns: Sequence[Column]) -> Table:
    """A row for each arm. A column that is empty is left out, and seeds are counted where the arms differ in them."""
    shown: list[Column] = [("Method", lambda arm, _: arm.label), ("lr", lambda arm, _: f"{arm.lr:g}" if arm.lr else "")]
    if any(arm.runs.keys() != baseline.runs.keys() for arm in arms):
        shown.append(("Seeds", lambda arm, _: str(len(arm.runs))))
    shown = [(title, cell) for title, cell in (*shown, *columns) if any(cell(arm, baseline) for arm in arms)]
    return Table([title for title, _ in shown], [[cell(arm, baseline) for _, cell in shown] for arm in arms])
