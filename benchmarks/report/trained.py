"""Runs of the in-process trainer on the `chain` task, with each visit's exact pass rate, for `estimates.py`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common.device import prepare_device
from benchmarks.common.methods import on_policy
from benchmarks.common.problems import ProblemSet
from benchmarks.common.recipe import Recipe
from benchmarks.common.trainer import Rollouts, Trainer
from benchmarks.report.estimates import compared
from benchmarks.tasks.chain import Chain
from retain_grpo.util.types import Ints

_SEEDS = (3, 4, 5)
_EPOCHS = (2, 4)
# Twice the tuned rate, so that there are falls to count.
_RECIPE = Recipe(training_prompts=4096, held_out_prompts=0, steps=512, batch_prompts=32, lr=4e-3)
# Under review, when a prompt is visited depends on its rewards.
_METHODS: dict[str, tuple[Recipe, dict[str, Any]]] = {
    "GRPO": (_RECIPE, {}),
    "GRPO with review": (_RECIPE, {"review_max_interval": 8}),
    "`retain_grpo`": (replace(_RECIPE, n=2, batch_prompts=128), {"adv_estimator": "retain_grpo"}),
}


class _Watched(Trainer):
    """A trainer that records its visits, each with the exact pass rate of the policy that was sampled."""

    def __init__(self, policies: Path, recipe: Recipe, seed: int) -> None:
        task = Chain()
        self._training = task.split(seed, _RECIPE.training_prompts, 0).training
        self.steps: list[pd.DataFrame] = []
        super().__init__(task.policy(seed, "cpu", policies), recipe, seed, self._training, watched={})

    def roll_out(self, problems: Sequence[int] | Ints, samples: int | Ints | None = None) -> Rollouts:
        batch = super().roll_out(problems, samples)
        rates = ProblemSet([self._training[each] for each in problems], self.policy.end).pass_rates(self.policy)
        successes = batch.rewards.reshape(len(problems), -1).sum(axis=1).astype(np.int64)
        columns = {"prompt": problems, "count": self.recipe.n, "successes": successes, "rate": rates}
        self.steps.append(pd.DataFrame(columns).assign(step=len(self.steps) + 1))
        return batch


def trained(policies: Path) -> list[dict[str, Any]]:
    """A comparison for each method, after 2 and after 4 of GRPO's epochs. `policies` keeps the pretrained policies."""
    prepare_device("cpu")
    prompts = _RECIPE.training_prompts
    measured = []
    for name, (recipe, settings) in _METHODS.items():
        trainers = [_Watched(policies, recipe, seed) for seed in _SEEDS]
        for trainer in trainers:
            trainer.run(partial(on_policy, **settings))
        for epochs in _EPOCHS:
            steps = epochs * _RECIPE.steps_in_epoch
            seeds = [compared(pd.concat(trainer.steps[:steps]), prompts) for trainer in trainers]
            measured.append({"run": name, "prompts": prompts, "epochs": epochs, "rollouts": recipe.n, "seeds": seeds})
    return measured
