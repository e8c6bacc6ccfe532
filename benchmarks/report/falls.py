"""How many falls the report finds, and how many it invents, on simulated prompts whose true pass rates are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from retain_grpo.runs.findings import Findings
from retain_grpo.runs.prompt_set import TRAINING, PromptSet, by_prompt, prompt_table
from retain_grpo.util.types import Ints

SEEDS = range(5)


@dataclass(frozen=True)
class Scenario:
    """`changed` of the prompts follow `rates`, one for each epoch.

    The others keep a rate drawn from 0 to 1. If they are `learnt`, each jumps from that to 1 at a random epoch.
    """

    name: str
    rates: Sequence[float]
    changed: int = 500
    prompts: int = 20_000
    rollouts: int = 8
    learnt: bool = False

    def sample(self, seed: int, in_pairs: bool = False) -> Ints:
        """Successes, (prompts, visits), with the changed prompts first. An epoch is one visit, or several pairs."""
        rng = np.random.default_rng(seed)
        rates = np.repeat(rng.random((self.prompts, 1)), len(self.rates), axis=1)
        if self.learnt:
            rates[np.arange(len(self.rates)) >= rng.integers(1, len(self.rates), (self.prompts, 1))] = 1
        rates[: self.changed] = self.rates
        if in_pairs:
            return rng.binomial(2, rates.repeat(self.rollouts // 2, axis=1))
        return rng.binomial(self.rollouts, rates)

    @property
    def ends_lower(self) -> bool:
        return self.rates[-1] < max(self.rates)


_COLLAPSE = [0.95] * 5 + [0.0]
_EARLY_DIP = [0.97, 0.0, 0.97, 0.97]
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
    Scenario("0.97, but 0 in the second epoch", _EARLY_DIP, changed=20),
    Scenario("The same, as the others jump to 1", _EARLY_DIP, changed=20, learnt=True),
    Scenario("0.9, 0.3 for four epochs, 0.9", [0.9] * 12 + [0.3] * 4 + [0.9] * 4),
)


def as_visits(successes: Ints, rollouts: int) -> pd.DataFrame:
    """From (prompts, visits) to the form that `PromptSet.visits` has."""
    prompt = np.repeat(np.arange(len(successes)), successes.shape[1])
    step = np.tile(np.arange(successes.shape[1]), len(successes))
    return pd.DataFrame({"prompt": prompt, "step": step, "count": rollouts, "successes": successes.ravel()})


def training_set(visits: pd.DataFrame, prompts: int) -> PromptSet:
    """Some `visits`, in order of step, as the report reads them."""
    table = prompt_table(map(str, range(prompts)), [""] * prompts)
    return PromptSet(TRAINING, table, by_prompt(visits), str)


def measure(scenario: Scenario, seeds: Sequence[int] = SEEDS) -> dict[str, Any]:
    """Means over the seeds. A verdict is false unless it is the changed prompts' true one."""
    changed = np.arange(scenario.prompts) < scenario.changed

    def found_and_false(successes: Ints, rollouts: int) -> tuple[int, int]:
        table = Findings.of(training_set(as_visits(successes, rollouts), scenario.prompts)).table
        right, wrong = (table.forgotten, table.recovered) if scenario.ends_lower else (table.recovered, table.forgotten)
        return (right & changed).sum(), (right & ~changed).sum() + wrong.sum()

    counts = []
    for seed in seeds:
        in_groups = found_and_false(scenario.sample(seed), scenario.rollouts)
        in_pairs = found_and_false(scenario.sample(seed, in_pairs=True), 2)
        counts.append((*in_groups, *in_pairs))
    means = pd.DataFrame(counts, columns=["found", "false", "found_in_pairs", "false_in_pairs"]).mean()
    return {
        "scenario": scenario.name,
        "epochs": len(scenario.rates),
        "rollouts": scenario.rollouts,
        "prompts": scenario.prompts,
        "changed": scenario.changed,
        "truth": "forgotten" if scenario.ends_lower else "recovered" if scenario.changed else None,
        "seeds": list(seeds),
        **means.to_dict(),
    }
