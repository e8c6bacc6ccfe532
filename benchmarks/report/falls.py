"""How many falls the report finds, and how many it invents, on simulated prompts whose true pass rates are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from retain_grpo.runs.falls import search_falls
from retain_grpo.runs.forgetting import find_falls
from retain_grpo.util.types import Bools, Ints

SEEDS = range(5)


@dataclass(frozen=True)
class Scenario:
    """`changed` of the prompts follow `rates`, one for each epoch. The others keep a rate drawn from 0 to 1."""

    name: str
    rates: Sequence[float]
    changed: int = 500
    prompts: int = 20_000
    rollouts: int = 8

    def sample(self, seed: int) -> Ints:
        """Successes, (prompts, epochs), with the changed prompts first."""
        rng = np.random.default_rng(seed)
        rates = np.repeat(rng.random((self.prompts, 1)), len(self.rates), axis=1)
        rates[: self.changed] = self.rates
        return rng.binomial(self.rollouts, rates)

    @property
    def ends_lower(self) -> bool:
        return self.rates[-1] < max(self.rates)


_COLLAPSE = [0.95] * 5 + [0.0]
SCENARIOS = (
    Scenario("Nothing changes", [0.0] * 6, changed=0),
    Scenario("Nothing changes", [0.0] * 20, changed=0),
    Scenario("0.95, then 0 in the last epoch", _COLLAPSE, prompts=170_000),
    Scenario("0.95, then 0 in the last epoch", _COLLAPSE),
    Scenario("0.95, then 0 in the last epoch", _COLLAPSE, changed=5),
    Scenario("0.95, then 0 in the last epoch", _COLLAPSE, rollouts=4),
    Scenario("0.95, then 0.5 in the last epoch", [0.95] * 5 + [0.5]),
    Scenario("Learned up to 0.95, then 0", [0.1, 0.4, 0.8, 0.95, 0.95, 0.0]),
    Scenario("From 0.95 evenly down to 0.2", np.linspace(0.95, 0.2, 20).tolist()),
    Scenario("0.9, then 0.45 from halfway", [0.9] * 10 + [0.45] * 10),
    Scenario("0.95, 0 for two epochs, 0.95", [0.95, 0.95, 0.95, 0.0, 0.0, 0.95]),
    Scenario("0.9, 0.3 for four epochs, 0.9", [0.9] * 12 + [0.3] * 4 + [0.9] * 4),
)


def as_visits(successes: Ints, rollouts: int) -> pd.DataFrame:
    """From (prompts, visits) to the form that `search_falls` takes."""
    prompt = np.repeat(np.arange(len(successes)), successes.shape[1])
    return pd.DataFrame({"prompt": prompt, "count": rollouts, "successes": successes.ravel()})


def measure(scenario: Scenario, seeds: Sequence[int] = SEEDS) -> dict[str, Any]:
    """Means over the seeds. A verdict is false unless it is the changed prompts' true one."""
    changed = np.arange(scenario.prompts) < scenario.changed
    counts = []
    for seed in seeds:
        successes = scenario.sample(seed)
        falls = search_falls(as_visits(successes, scenario.rollouts), scenario.prompts)
        right, wrong = (falls.forgotten, falls.recovered) if scenario.ends_lower else (falls.recovered, falls.forgotten)
        counts.append(
            {
                "found": (right & changed).sum(),
                "false": (right & ~changed).sum() + wrong.sum(),
                "too_few_samples_for_a_late_fall": falls.too_few_if_late.sum(),
                "flagged_by_pooling": (_last_three_against_the_rest(successes, scenario.rollouts) & changed).sum(),
            }
        )
    return {
        "scenario": scenario.name,
        "epochs": len(scenario.rates),
        "rollouts": scenario.rollouts,
        "prompts": scenario.prompts,
        "changed": scenario.changed,
        "truth": "forgotten" if scenario.ends_lower else "recovered" if scenario.changed else None,
        "seeds": list(seeds),
        **pd.DataFrame(counts).mean().to_dict(),
    }


def _last_three_against_the_rest(successes: Ints, rollouts: int) -> Bools:
    """The plain alternative: one fixed comparison for each prompt."""
    before, after = np.split(successes, [-3], axis=1)
    n_before, n_after = (np.full(len(part), rollouts * part.shape[1]) for part in (before, after))
    return find_falls(n_before, before.sum(axis=1), n_after, after.sum(axis=1)).significant
