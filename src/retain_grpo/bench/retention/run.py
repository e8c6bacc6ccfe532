"""Runs the retention benchmark: methods x learning rates x seeds on one task."""

import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from retain_grpo.bench.common.methods import METHODS, settings_of
from retain_grpo.bench.common.results import DEFAULT_N, RunSpec, label, read_results, write_results
from retain_grpo.bench.common.summary import Run
from retain_grpo.bench.common.trainer import Arena, BudgetSpent
from retain_grpo.bench.retention.pretraining import prepare
from retain_grpo.bench.retention.tasks import TASKS
from retain_grpo.core.settings import non_negative, whole_number
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable

_GROUP_SIZES = (2, 4, 8, 16)


@dataclass(frozen=True)
class RunOptions:
    """What the runs of one command share."""

    epochs: int = 40
    jobs: int = 1
    resume: bool = False  # keep the runs that the output holds, and measure only the others
    policies: Path | None = None  # a folder for pretrained policies

    def __post_init__(self) -> None:
        whole_number("--epochs", self.epochs, 2)
        whole_number("--jobs", self.jobs, 1)
        if self.policies:
            check_writable(self.policies / "policy.pt")


def tuned_rates() -> dict[str, dict[str, float]]:
    """Task -> a method's `label` -> its default rate, which the search seeds chose."""
    return json.loads(files("retain_grpo.bench.retention").joinpath("tuned_rates.json").read_text())


def plan_runs(
    task: str, methods: Sequence[str], seeds: Sequence[int], rates: Sequence[float], n: int = DEFAULT_N
) -> list[RunSpec]:
    """With no `rates`, each method runs at its tuned one. With no `methods`, all run that can."""
    if task not in TASKS:
        raise RetainError(f"Unknown task {task!r}. Choose from {', '.join(TASKS)}.")
    if unknown := [method for method in methods if method not in METHODS]:
        raise RetainError(f"Unknown method {unknown[0]!r}. Choose from {', '.join(METHODS)}.")
    if n not in _GROUP_SIZES:
        raise RetainError(f"--n must be one of {', '.join(map(str, _GROUP_SIZES))}, not {n}.")
    tuned = {} if rates else tuned_rates()[task]
    methods = methods or [method for method in METHODS if rates or label(method, n) in tuned] or list(METHODS)
    if not rates and (untuned := [method for method in methods if label(method, n) not in tuned]):
        raise RetainError(f"{label(untuned[0], n)} has no tuned rate on {task}. Give --lr.")
    return [
        RunSpec(task, method, whole_number("A seed", seed, 0), non_negative("--lr", lr), n)
        for seed in dict.fromkeys(seeds)
        for method in dict.fromkeys(methods)
        for lr in dict.fromkeys(rates or [tuned[label(method, n)]])
    ]


def run_one(spec: RunSpec, options: RunOptions) -> dict[str, Any]:
    torch.set_num_threads(1)  # faster at this size, and the same sums whatever the core count
    arena = Arena(prepare(spec.task, spec.seed, options.policies), spec.lr, spec.seed, options.epochs, spec.n)
    with suppress(BudgetSpent):
        METHODS[spec.method](arena)
    return {**asdict(spec), "settings": settings_of(spec.method), **arena.measurements()}


def run_retention(plan: Sequence[RunSpec], options: RunOptions, output: Path) -> list[Run]:
    """Returns the runs of `output`, which is rewritten after each one, so that a kill loses little."""
    task = plan[0].task
    runs = _earlier_runs(output, task, options.epochs) if options.resume and output.exists() else []
    finished = set(map(RunSpec.of, runs))
    missing = [spec for spec in plan if spec not in finished]
    with ProcessPoolExecutor(options.jobs, mp_context=multiprocessing.get_context("spawn")) as pool:
        results = (pool.map if options.jobs > 1 else map)(partial(run_one, options=options), missing)
        for run in tqdm(results, total=len(missing), desc=task, unit="run"):
            runs.append(run)
            write_results(output, options.epochs, runs)
    return runs


def _earlier_runs(output: Path, task: str, epochs: int) -> list[Run]:
    earlier = read_results(output)
    remedy = "Choose another output, or leave out --resume to replace it."
    if earlier.epochs != epochs:
        raise RetainError(f"{output} holds runs of {earlier.epochs} epochs, not {epochs}. {remedy}")
    for run in earlier.runs:
        if run["task"] != task:
            raise RetainError(f"{output} holds runs on {run['task']}, not {task}. {remedy}")
        if "settings" in run and run["settings"] != settings_of(run["method"]):
            raise RetainError(f"{output} holds runs of {run['method']} with other settings. {remedy}")
    return earlier.runs
