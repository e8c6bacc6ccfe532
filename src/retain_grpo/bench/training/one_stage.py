"""GRPO, `ema_grpo` and the presets, compared through main_ppo itself on the CPU back end, at equal rollouts."""

import random
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retain_grpo.bench.common import main_ppo as runs
from retain_grpo.bench.common.arms import Arm, arms_of, default_baseline
from retain_grpo.bench.common.main_ppo import Examples, Recipe
from retain_grpo.bench.common.summary import Run, points
from retain_grpo.core.passk import pass_at_k
from retain_grpo.cpu.launch import QuickLauncher
from retain_grpo.demo import task as demo_task
from retain_grpo.util.errors import RetainError
from retain_grpo.util.table import Table

FORMAT = "retain-grpo-training"
VERSION = 1
_PROMPTS = 64


@dataclass(frozen=True)
class Method:
    override: str
    pre_init: bool  # which costs it an epoch of its rollouts


METHODS = {
    "grpo": Method("algorithm.adv_estimator=grpo", pre_init=False),
    "ema_grpo": Method("algorithm.adv_estimator=ema_grpo", pre_init=True),
    "retain": Method("+preset=retain", pre_init=True),
    "anchor": Method("+preset=anchor", pre_init=False),
}


@dataclass(frozen=True)
class Task:
    recipe: Recipe
    epochs: int
    lr: float  # for a method that is not in `tuned_rates`
    tuned_rates: dict[str, float]


TASKS = {
    "addition": Task(runs.TINY, epochs=8, lr=5e-4, tuned_rates={"grpo": 5e-4, "anchor": 2e-3}),
    "products": Task(runs.SMALL, epochs=5, lr=5e-6, tuned_rates={}),
}


@dataclass(frozen=True)
class Start:
    """What the runs of one seed share."""

    model: Path
    prompts: Path  # a file of the first half of `examples`
    examples: Examples  # the second half is held out


def run_training(
    task: str, methods: Sequence[str], seeds: Sequence[int], epochs: int | None, work: Path, rates: Sequence[float] = ()
) -> dict[str, Any]:
    """Each method at each of `rates`, or else at its own. `work` is a scratch folder, which is removed at the end."""
    if task not in TASKS or not set(methods) <= set(METHODS):
        raise RetainError(f"Choose a task from {', '.join(TASKS)}, and methods from {', '.join(METHODS)}.")
    settings = TASKS[task]
    epochs = epochs or settings.epochs
    results = []
    torch.set_num_threads(1)
    with QuickLauncher.started() as launcher:
        for seed in seeds:
            start = prepare(task, seed, work.absolute() / f"seed_{seed}")
            before = runs.pass_counts(start.model, start.examples, settings.recipe, "before")
            for method in methods or METHODS:
                for lr in rates or [settings.tuned_rates.get(method, settings.lr)]:
                    run = {"task": task, "method": method, "seed": seed, "lr": lr}
                    results.append(
                        run | _run(launcher, settings.recipe, start, before, METHODS[method], seed, lr, epochs)
                    )
                    print(f"{task}: {method}, seed {seed}, lr {lr:g}: {results[-1]['pass_at_1']:.3f}", file=sys.stderr)
    shutil.rmtree(work)
    return {"format": FORMAT, "version": VERSION, "epochs": epochs, "runs": results}


def prepare(task: str, seed: int, folder: Path) -> Start:
    shutil.rmtree(folder, ignore_errors=True)
    rng = random.Random(seed)
    model = folder / "model"
    if task == "products":
        examples = rng.sample(demo_task.PRODUCTS, 2 * _PROMPTS)
        runs.line_ending_smol(model)
    else:
        examples = [(f"{a:02}+{b:02}=", f"{a + b:03}") for a in range(100) for b in range(100)]
        rng.shuffle(examples)
        runs.pretrained_on_sums(examples[2 * _PROMPTS :], seed, rng).save(model)
    demo_task.write_prompts(folder / "prompts.parquet", examples[:_PROMPTS])
    return Start(model, folder / "prompts.parquet", examples[: 2 * _PROMPTS])


def _run(
    launcher: QuickLauncher,
    recipe: Recipe,
    start: Start,
    before: list[int],
    method: Method,
    seed: int,
    lr: float,
    epochs: int,
) -> dict[str, Any]:
    steps = (epochs - method.pre_init) * _PROMPTS // recipe.batch
    overrides = [*runs.base_overrides(recipe, start.model, start.prompts, seed, steps, lr), method.override]
    started = time.monotonic()
    trained = runs.train(launcher, overrides, start.prompts.with_name("run"), steps)
    minutes = round((time.monotonic() - started) / 60, 1)
    after = runs.pass_counts(trained, start.examples, recipe, "after")
    samples = recipe.samples
    return {
        "steps": steps,
        "minutes": minutes,
        "rollouts": epochs * _PROMPTS * runs.ROLLOUT_N,
        "pass_at_1_before": np.mean(before[:_PROMPTS]) / samples,
        "pass_at_1": np.mean(after[:_PROMPTS]) / samples,
        "pass_at_8": pass_at_k([samples] * _PROMPTS, after[:_PROMPTS], 8).mean(),
        "heldout_pass_at_1_before": np.mean(before[_PROMPTS:]) / samples,
        "heldout_pass_at_1": np.mean(after[_PROMPTS:]) / samples,
        **runs.count_lost(before[:_PROMPTS], after[:_PROMPTS], samples),
        "samples": samples,
        "correct_before": before,
        "correct_after": after,
    }


def training_table(results: Sequence[Run]) -> Table:
    """A row for each method and rate. Gains are over `grpo` at its most accurate rate, paired by seed."""
    arms = arms_of([{**run, "n": runs.ROLLOUT_N} for run in results])
    baseline = default_baseline(arms)

    def cells(arm: Arm, figure: str) -> list[str]:
        before_and_after = (f"{100 * arm.mean(name):.1f}" for name in (f"{figure}_before", figure))
        return [*before_and_after, "" if arm is baseline else points(arm.gains(baseline, figure))]

    rows = [
        [
            arm.label,
            f"{arm.lr:g}",
            *cells(arm, "pass_at_1"),
            f"{100 * arm.mean('pass_at_8'):.1f}",
            *cells(arm, "heldout_pass_at_1"),
            f"{arm.mean('forgotten'):.1f} of {arm.mean('mastered_before'):.1f}",
        ]
        for arm in arms
    ]
    header = ["Method", "lr", "Before", "pass@1", "Gain", "pass@8", "Held out before", "Held out", "Gain", "Forgotten"]
    return Table(header, rows)
