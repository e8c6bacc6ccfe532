"""How near the report's estimate of fallen prompts comes to the truth, where the true pass rates are known.

In a simulated run the falls are planted. In a run of the in-process trainer they are not, and the policy gives each
prompt's exact pass rate at each visit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.report.falls import training_set
from retain_grpo.core.mixture import FALL
from retain_grpo.report.estimate import Estimates, earlier_visit
from retain_grpo.runs.findings import Findings
from retain_grpo.runs.stretches import in_stretches
from retain_grpo.util.table import Table

SEEDS = range(1000, 1020)


@dataclass(frozen=True)
class Simulation:
    """`fallen` prompts drop by 0.3 to 0.5, from 0.8 to 0.98, at an epoch drawn at random.

    The others keep a rate drawn evenly from 0 to 1. If they `learn`, most begin near 0 or 1, and rise. With `uneven`,
    a fifth of the visits are missing, and a visit has `rollouts`, half as many or twice as many.
    """

    epochs: int
    rollouts: int
    fallen: int
    learn: bool = False
    uneven: bool = False
    prompts: int = 17_000

    def visits(self, seed: int) -> pd.DataFrame:
        """`prompt`, `step`, `count`, `successes` and the true `rate`."""
        rng = np.random.default_rng(seed)
        epochs = np.arange(self.epochs)
        start = rng.beta(0.5, 0.5, (self.prompts, 1)) if self.learn else rng.random((self.prompts, 1))
        rise = start * (1 - start) * rng.random(start.shape) * self.learn
        rates = start + rise * epochs / epochs[-1]
        planted = (self.fallen, 1)
        has_fallen = epochs >= rng.integers(1, self.epochs, planted)
        rates[: self.fallen] = rng.uniform(0.8, 0.98, planted) - has_fallen * rng.uniform(0.3, 0.5, planted)
        prompt, step = np.indices(rates.shape).reshape(2, -1)
        count = (
            rng.choice([self.rollouts // 2, self.rollouts, 2 * self.rollouts], len(step))
            if self.uneven
            else self.rollouts
        )
        visits = pd.DataFrame({"prompt": prompt, "step": step, "count": count, "rate": rates.ravel()})
        visits["successes"] = rng.binomial(visits["count"], visits.rate)
        return visits[rng.random(len(visits)) >= 0.2 * self.uneven]


SIMULATIONS = (
    *(
        Simulation(epochs, rollouts, fallen, learn=epochs == 4)
        for fallen in (1000, 0)
        for rollouts in (8, 5)
        for epochs in (2, 4)
    ),
    Simulation(4, 8, 1000, uneven=True),
)


def simulated(simulation: Simulation, seeds: Sequence[int] = SEEDS) -> dict[str, Any]:
    """The comparison of each seed's run, and of the same run in pairs."""
    runs = {seed: simulation.visits(seed) for seed in seeds}
    name = "Others learn" if simulation.learn else "Others are steady"
    return {
        "run": name + ", uneven visits" * simulation.uneven,
        "prompts": simulation.prompts,
        "epochs": simulation.epochs,
        "rollouts": simulation.rollouts,
        "seeds": [compared(visits, simulation.prompts) for visits in runs.values()],
        "in_pairs": [compared(visits, simulation.prompts, in_pairs(visits, seed)) for seed, visits in runs.items()],
    }


def compared(visits: pd.DataFrame, prompts: int, shown: pd.DataFrame | None = None) -> dict[str, Any]:
    """The report's figures beside the true ones. `visits` is in order of step, and has each visit's true `rate`.

    The report reads `shown`, if the same rollouts are given to it in another form.
    """
    figures = Estimates(Findings.of(training_set(visits if shown is None else shown, prompts))).of_set
    truth = in_stretches(training_set(visits.assign(successes=visits.rate * visits["count"]), prompts))
    rates = (truth.visits.successes / truth.visits["count"]).to_numpy()
    first = truth.first[truth.length > 1]
    length = truth.length[truth.length > 1]
    drops = rates[first + earlier_visit(figures["estimated_since"], length)] - rates[first + length - 1]
    return figures | {"fallen": int((drops >= FALL).sum()), "true_points_lost": 100 * drops.clip(min=0).mean()}


def in_pairs(visits: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each prompt's rollouts, drawn again at the same true rates, two to a visit. `visits` is ordered by prompt."""
    rollouts = visits.loc[visits.index.repeat(visits["count"]), ["prompt", "rate"]].reset_index(drop=True)
    rollouts["right"] = np.random.default_rng([seed, 2]).random(len(rollouts)) < rollouts.rate
    rollouts["step"] = rollouts.groupby("prompt").cumcount() // 2
    return rollouts.groupby(["prompt", "step"]).right.agg(count="size", successes="sum").reset_index()


def estimates_table(measured: list[dict[str, Any]]) -> Table:
    header = [
        "Run",
        "Prompts",
        "Epochs",
        "n",
        "Truly fell",
        "Estimate",
        "Error",
        "Mean interval",
        "It covers",
        "Points lost, true",
    ]
    rows = []
    for row in measured:
        run = [row["run"], f"{row['prompts']:,}", str(row["epochs"]), str(row["rollouts"])]
        rows.append([*run, *_cells(row["seeds"])])
        if "in_pairs" in row:
            rows.append(["The same, in pairs", "", "", "2", *_cells(row["in_pairs"])])
    return Table(header, rows)


def _cells(comparisons: list[dict[str, Any]]) -> list[str]:
    seeds = pd.DataFrame(comparisons)
    low, high = np.array(seeds.estimated_fallen_interval.tolist()).T
    return [
        _span(seeds.fallen, ","),
        _span(seeds.estimated_fallen, ","),
        _span(seeds.estimated_fallen / seeds.fallen - 1, "+.0%") if seeds.fallen.all() else "",
        f"{low.mean():,.0f} to {high.mean():,.0f}",
        f"{seeds.fallen.between(low, high).sum()} of {len(seeds)}",
        f"{seeds.points_lost.mean():.1f}, {seeds.true_points_lost.mean():.1f}",
    ]


def _span(values: pd.Series, style: str) -> str:
    return " to ".join(dict.fromkeys(f"{value:{style}}" for value in (values.min(), values.max())))
