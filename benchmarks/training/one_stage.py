"""The benchmark `training`: GRPO, our estimators and the presets through main_ppo, at equal rollouts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.arms import arms_of, baseline_of, gain_in, mean_of, table_of
from benchmarks.common.main_ppo import Job, MainPpo
from benchmarks.common.methods import on_policy, preset
from benchmarks.common.probe import fingerprint_of_run, probe
from benchmarks.common.problems import LAPSED_AT, MASTERED_AT
from benchmarks.common.recipe import DEFAULT_N, Recipe
from benchmarks.common.results import Record
from benchmarks.common.stamps import bears, stamp
from benchmarks.training import path_reward
from benchmarks.training.starts import Examples, start_of
from retain_grpo.core.passk import pass_at_k
from retain_grpo.demo import reward as demo_reward
from retain_grpo.demo.task import write_prompts
from retain_grpo.generation.interface import Request, Sampling, derive_seed
from retain_grpo.generation.transformers_engine import TransformersEngine, stop_token_ids
from retain_grpo.util.errors import RetainError
from retain_grpo.util.table import Table
from retain_grpo.util.types import Ints

BENCHMARK = "training"
METHODS = {
    "grpo": "algorithm.adv_estimator=grpo",
    "ema_grpo": "algorithm.adv_estimator=ema_grpo",
    "retain_grpo": "algorithm.adv_estimator=retain_grpo",
    "retain": "+preset=retain",
    "anchor": "+preset=anchor",
}
_WITH_PRE_INIT = ("ema_grpo",)  # which costs it an epoch of its rollouts
_IN_PAIRS = ("retain_grpo", "retain")
_MOST_MEASURED = 256  # of the training prompts


@dataclass(frozen=True)
class Task:
    """Every method has the recipe's rate. A pass rate comes from `samples` responses."""

    recipe: Recipe
    samples: int
    reward: ModuleType = demo_reward


TASKS = {
    "chain": Task(Recipe(256, 500, 80, batch_prompts=32, lr=1e-3, response_limit=10), 8),
    "path": Task(Recipe(896, 500, 56, batch_prompts=16, lr=1e-3, response_limit=9), 8, path_reward),
    "addition": Task(Recipe(64, 64, 32, batch_prompts=16, lr=5e-4, response_limit=4), 128),
    "products": Task(Recipe(64, 64, 40, batch_prompts=8, lr=5e-6, response_limit=6), 16),
}


def run_training(
    name: str, methods: Sequence[str], seeds: Sequence[int], epochs: int | None, rates: Sequence[float] = ()
) -> Record:
    """Each method on each seed, at each of `rates` or else at the task's."""
    if name not in TASKS or not set(methods) <= set(METHODS):
        raise RetainError(f"Choose a task from {', '.join(TASKS)}, and methods from {', '.join(METHODS)}.")
    task = TASKS[name]
    epoch = task.recipe.steps_in_epoch
    epochs = epochs or task.recipe.steps // epoch
    runs = []
    torch.set_num_threads(1)
    with MainPpo.started() as main_ppo:
        for seed in seeds:
            model, examples = start_of(name, task.recipe, seed, main_ppo)
            prompts = main_ppo.scratch / f"prompts_{seed}.parquet"
            write_prompts(prompts, examples[: task.recipe.training_prompts])
            del examples[_MOST_MEASURED : task.recipe.training_prompts]
            before = _pass_counts(model, examples, task, "before")
            for method in methods or METHODS:
                for lr in rates or [task.recipe.lr]:
                    recipe = replace(task.recipe, lr=lr, steps=(epochs - (method in _WITH_PRE_INIT)) * epoch)
                    if method in _IN_PAIRS:
                        recipe = replace(recipe, n=2, batch_prompts=recipe.step_rollouts // 2)
                    job = Job(model, prompts, recipe, seed, f"pkg://{task.reward.__name__}")
                    started = time.monotonic()
                    trained = main_ppo.train(job, [METHODS[method]])
                    run = {
                        "task": name,
                        "method": method,
                        "settings": {},
                        "seed": seed,
                        "lr": lr,
                        "n": recipe.n,
                        "steps": recipe.steps,
                        **stamp(fingerprint(method, recipe.n)),
                    }
                    run["minutes"] = round((time.monotonic() - started) / 60, 1)
                    run["rollouts"] = epochs * epoch * recipe.step_rollouts
                    runs.append(run | _figures(task, before, _pass_counts(trained, examples, task, "after")))
    return {"epochs": epochs, "runs": runs}


def is_current(run: Record) -> bool:
    """Whether today's core computes what the one that measured this run did."""
    return run["method"] in METHODS and bears(run, fingerprint(run["method"], run.get("n", DEFAULT_N)))


@cache
def fingerprint(method: str, n: int) -> float:
    """Of the core under this method. The in-process trainer stands in for verl and our adapter."""
    key, _, value = METHODS[method].partition("=")
    settings = preset(value) if key == "+preset" else {"adv_estimator": value}
    return fingerprint_of_run(probe(partial(on_policy, **settings), n))


def _pass_counts(folder: Path, examples: Examples, task: Task, occasion: str) -> Ints:
    """How many of the task's samples of each prompt are right, (examples,). One `occasion` gives one set of seeds."""
    assert task.recipe.response_limit is not None, "main_ppo needs a limit"
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    requests = []
    for prompt, _ in examples:
        seeds = tuple(derive_seed(occasion, prompt, sample) for sample in range(task.samples))
        prompt_ids = tuple(tokenizer.encode(prompt, add_special_tokens=False))
        requests.append(Request(prompt_ids, seeds, task.recipe.response_limit))
    groups = TransformersEngine(model, stop_token_ids(model, tokenizer)).generate(requests, Sampling())
    counts = []
    for group, (_, answer) in zip(groups, examples, strict=True):
        texts = [tokenizer.decode(sample.token_ids, skip_special_tokens=True) for sample in group]
        counts.append(sum(task.reward.compute_score(text, answer) for text in texts))
    return np.array(counts, dtype=np.int64)


def _figures(task: Task, before: Ints, after: Ints) -> Record:
    trained = min(task.recipe.training_prompts, _MOST_MEASURED)
    mastered = before[:trained] / task.samples >= MASTERED_AT
    return {
        "pass_at_1_before": before[:trained].mean() / task.samples,
        "pass_at_1": after[:trained].mean() / task.samples,
        "pass_at_8": pass_at_k([task.samples] * trained, after[:trained], 8).mean(),
        "heldout_pass_at_1_before": before[trained:].mean() / task.samples,
        "heldout_pass_at_1": after[trained:].mean() / task.samples,
        "mastered_before": int(mastered.sum()),
        "forgotten": int((after[:trained][mastered] / task.samples <= LAPSED_AT).sum()),
        "samples": task.samples,
        "correct_before": before.tolist(),
        "correct_after": after.tolist(),
    }


def training_table(runs: Sequence[Record]) -> Table:
    """A row for each method and rate. Gains are over `grpo` at its most accurate rate, paired by seed."""
    arms = arms_of(runs)
    columns = [
        mean_of("Before", "pass_at_1_before"),
        mean_of("pass@1", "pass_at_1"),
        gain_in("pass_at_1"),
        mean_of("pass@8", "pass_at_8"),
        mean_of("Held out before", "heldout_pass_at_1_before"),
        mean_of("Held out", "heldout_pass_at_1"),
        gain_in("heldout_pass_at_1"),
        mean_of("Mastered before", "mastered_before", scale=1),
        mean_of("Forgotten", "forgotten", scale=1),
    ]
    return table_of(arms, baseline_of(arms, "pass_at_1"), columns)
