"""Runs the retention benchmark: methods x learning rates x seeds on one task."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import filterfalse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common.device import prepare_device
from benchmarks.common.methods import Method, method_of, parse_methods
from benchmarks.common.probe import fingerprint_of_run, probe
from benchmarks.common.problems import LAPSED_AT, MASTERED_AT, ProblemSet
from benchmarks.common.recipe import DEFAULT_N, Recipe, name_with_n
from benchmarks.common.results import Record, in_processes, read_results, write_results
from benchmarks.common.stamps import bears, fingerprint_of, stamp
from benchmarks.common.trainer import Trainer
from benchmarks.retention.catalogue import TASKS, methods, rates_for
from benchmarks.tasks.start import SyntheticTask
from retain_grpo.util.errors import RetainError

BENCHMARK = "retention"
# Pass rates of all training prompts would cost more than the training. Beyond the first number, the second are watched.
_MOST_WATCHED = 512
_WATCHED_OF_MANY = 128


@dataclass(frozen=True)
class RunSpec:
    """What tells one run of a task from another."""

    method: Method
    seed: int
    lr: float
    n: int

    def record(self) -> Record:
        return {
            "method": self.method.name,
            "seed": self.seed,
            "lr": self.lr,
            "n": self.n,
            "settings": dict(self.method.settings),
        }

    def describes(self, run: Record) -> bool:
        return self.record().items() <= run.items()


@dataclass(frozen=True)
class Retention:
    """What the runs of one command share. `policies` is a folder that keeps the pretrained policies.

    The rollouts are those of `epochs` passes over the task's own number of prompts, whatever `prompts` is. A `brief`
    run measures only its last held-out pass@1, which is all that a search needs.
    """

    task: str
    epochs: int
    device: str = "cpu"
    policies: Path | None = None
    prompts: int | None = None
    brief: bool = False

    @property
    def training_prompts(self) -> int:
        return self.prompts or TASKS[self.task].training_prompts

    def plan(self, texts: Sequence[str], seeds: Sequence[int], rates: Sequence[float], n: int | None) -> list[RunSpec]:
        """With no `rates`, each method runs at its default one, and with no `n`, in its usual groups.

        With no method `texts`, all run that can.
        """
        tuned = rates_for(self.task, self.training_prompts)

        def label(method: Method) -> str:
            return name_with_n(method.name, n or method.usual_n)

        def rates_of(method: Method) -> Sequence[float]:
            default = tuned.get(label(method), TASKS[self.task].lr)
            return rates or ([] if default is None else [default])

        chosen = parse_methods(texts, methods()) or list(filter(rates_of, methods())) or methods()
        for method in chosen:
            if not rates_of(method):
                raise RetainError(f"{label(method)} has no tuned rate on {self.task}. Give --lr.")
            if n == 1 and method.usual_n == DEFAULT_N:
                raise RetainError(f"{method.name} needs groups. Raise --n.")
            if (batch := TASKS[self.task].step_rollouts // (n or method.usual_n)) > self.training_prompts:
                raise RetainError(f"A step of {label(method)} has {batch} prompts. Raise --prompts, or --n.")
        return [
            RunSpec(method, seed, lr, n or method.usual_n)
            for seed in dict.fromkeys(seeds)
            for method in chosen
            for lr in dict.fromkeys(rates_of(method))
        ]

    def run(self, plan: Sequence[RunSpec], output: Path, processes: int = 1, resume: bool = False) -> list[Record]:
        """Returns the runs of `output`, which is rewritten after each one, so that a kill loses little.

        With `resume`, the runs that `output` holds are kept, and only the missing and the stale ones are measured. A
        stale run that is not in the plan stays, with the stamp of the code that measured it.
        """
        runs = self._earlier_runs(output) if resume and output.exists() else []
        current = list(filter(is_current, runs))
        missing = [spec for spec in plan if not any(map(spec.describes, current))]
        with TemporaryDirectory() as scratch:
            policies = self.policies or Path(scratch)
            problems = TASKS[self.task].problems
            if isinstance(problems, SyntheticTask):
                seeds = {spec.seed for spec in missing if not (policies / problems.policy_file(spec.seed)).exists()}
                list(in_processes(partial(self._pretrain, policies), sorted(seeds), processes))
            measured = in_processes(partial(self.measure, policies), missing, processes)
            for done, (spec, run) in enumerate(zip(missing, measured, strict=True), start=1):
                runs = [*filterfalse(spec.describes, runs), run]
                write_results(output, BENCHMARK, {**self._header(), "runs": runs})
                print(f"{self.task}: {done} of {len(missing)} runs", file=sys.stderr)
        if stale := len(runs) - len(current) - len(missing):
            print(f"Other code measured {stale} of the runs in {output}, and they stay as they are.", file=sys.stderr)
        return runs

    def trainer(self, policies: Path, seed: int, lr: float, n: int = DEFAULT_N) -> Trainer:
        """A trainer at its start, which watches the `training` and the `held_out` problems unless it is `brief`."""
        task = TASKS[self.task]
        epoch = task.training_prompts * DEFAULT_N // task.step_rollouts  # whatever `n` is, so that budgets are equal
        sizes = self.training_prompts, task.held_out_prompts
        # On more prompts an epoch is no landmark, and half as many points give the curve for less.
        curve_every = 2 * epoch if self.training_prompts > task.training_prompts else epoch
        recipe = Recipe(*sizes, self.epochs * epoch, task.step_rollouts // n, lr, n, curve_every=curve_every)
        policy = task.problems.policy(seed, self.device, policies)
        split = task.problems.split(seed, *sizes)
        if len({problem.prompt for problem in split.training + split.held_out}) < sum(sizes):
            raise RetainError(f"{self.task} has fewer than {self.training_prompts} training prompts. Lower --prompts.")
        watched = {
            "training": ProblemSet(split.training[:: _stride(recipe)], policy.end, samples=task.samples),
            # Only the mean of these is read.
            "held_out": ProblemSet(split.held_out, policy.end, samples=task.samples // 2),
        }
        return Trainer(policy, recipe, seed, split.training, watched, measures_curves=not self.brief)

    def measure(self, policies: Path, spec: RunSpec) -> Record:
        """One run, as it stands in the results."""
        device = prepare_device(self.device)
        trainer = self.trainer(policies, spec.seed, spec.lr, spec.n)
        trainer.run(spec.method)
        figures = _last_figures(trainer) if self.brief else figures_of(trainer)
        code = stamp(fingerprint(self.task, spec.method, spec.n, self.brief))
        return {"task": self.task, **spec.record(), "device": device, **code, **figures}

    def _header(self) -> Record:
        return {"epochs": self.epochs, "prompts": self.training_prompts}

    def _pretrain(self, policies: Path, seed: int) -> None:
        prepare_device(self.device)
        TASKS[self.task].problems.policy(seed, self.device, policies)

    def _earlier_runs(self, output: Path) -> list[Record]:
        earlier = read_results(output, BENCHMARK)
        remedy = "Choose another output, or leave out --resume to replace it."
        if earlier["epochs"] != self.epochs:
            raise RetainError(f"{output} holds runs of {earlier['epochs']} epochs, not {self.epochs}. {remedy}")
        if (prompts := earlier.get("prompts", TASKS[self.task].training_prompts)) != self.training_prompts:
            raise RetainError(f"{output} holds runs on {prompts} prompts, not {self.training_prompts}. {remedy}")
        for run in earlier["runs"]:
            if run["task"] != self.task:
                raise RetainError(f"{output} holds runs on {run['task']}, not {self.task}. {remedy}")
        return earlier["runs"]


def is_current(run: Record) -> bool:
    """Whether today's code computes what the code that measured this run did."""
    method = method_of(run, methods())
    return method is not None and bears(run, fingerprint(run["task"], method, run["n"], brief="curves" not in run))


def fingerprint(task: str, method: Method, n: int, brief: bool = False) -> float:
    """Of the task's problems, of the method in groups of `n`, and of the further figures of a run that is not brief."""
    of_run, of_figures = _fingerprints_of_method(method, n)
    return _fingerprint_of_task(task) + of_run + (0.0 if brief else of_figures)


@cache
def _fingerprint_of_task(name: str) -> float:
    problems = TASKS[name].problems
    if not isinstance(problems, SyntheticTask):  # its problems would need a tokenizer from the hub
        return 0.0
    drawn = problems.split(0, 16, 16).training
    return fingerprint_of(*(tokens for each in drawn for tokens in (each.prompt, *each.answers)))


@cache
def _fingerprints_of_method(method: Method, n: int) -> tuple[float, float]:
    trainer = probe(method, n)
    figures = figures_of(trainer)
    published = ("pass_at_1", "heldout_pass_at_1", "heldout_pass_at_16", "mastered", "lapsed")
    return fingerprint_of_run(trainer), fingerprint_of([figures[name] for name in published])


def _stride(recipe: Recipe) -> int:
    """One in so many training prompts is watched."""
    return 1 if recipe.training_prompts <= _MOST_WATCHED else math.ceil(recipe.training_prompts / _WATCHED_OF_MANY)


def _last_figures(trainer: Trainer) -> Record:
    held_out = trainer.watched["held_out"].pass_rates(trainer.policy).mean()
    costs = trainer.costs
    return {"rollouts": costs.rollouts, "compute": round(costs.compute), "heldout_pass_at_1": round(held_out, 5)}


def figures_of(trainer: Trainer) -> Record:
    """The figures of a finished run. Those with a curve are taken at even intervals, and at the end."""
    snapshots = trainer.snapshots
    rates = np.array([snapshot.pass_rates["training"] for snapshot in snapshots])
    positions = np.arange(rates.shape[1]) * _stride(trainer.recipe)
    in_training = np.array([positions < snapshot.available for snapshot in snapshots])
    mastered = np.logical_or.accumulate((rates >= MASTERED_AT) & in_training)
    fallen = mastered & (rates <= LAPSED_AT)
    curves = {
        "rollouts": [snapshot.costs.rollouts for snapshot in snapshots],
        "trained_tokens": [snapshot.costs.trained_response_tokens for snapshot in snapshots],
        "compute": [round(snapshot.costs.compute) for snapshot in snapshots],
        "seconds": [round(snapshot.seconds, 2) for snapshot in snapshots],
        "pass_at_1": rates.mean(axis=1).round(5).tolist(),
        "pass_at_8": (1 - (1 - rates) ** 8).mean(axis=1).round(5).tolist(),
        "heldout_pass_at_1": [round(float(snapshot.pass_rates["held_out"].mean()), 5) for snapshot in snapshots],
        "mastered": mastered.sum(axis=1).tolist(),
        "lapsed": np.logical_or.accumulate(fallen).sum(axis=1).tolist(),
    }
    costs = trainer.costs
    return {
        **{name: curve[-1] for name, curve in curves.items()},
        "heldout_pass_at_16": round(trainer.watched["held_out"].pass_at(16, trainer.policy), 5),
        "forgotten": int(fallen[-1].sum()),
        "diversity": round(trainer.watched["training"].diversity(trainer.policy), 3),
        "entropy": round(trainer.watched["training"].entropy(trainer.policy), 4),
        "tokens_with_advantage": costs.tokens_with_advantage,
        "replay_advantage_share": round(costs.replayed_advantage / costs.advantage, 4) if trainer.kept else None,
        "lucky_share": _lucky_share(trainer) if trainer.kept else None,
        "curves": curves,
    }


def _lucky_share(trainer: Trainer) -> float:
    """Of the responses that are kept at the end."""
    lucky = trainer.problems.is_lucky(np.array(list(trainer.kept)), np.array(list(trainer.kept.values())))
    return round(float(lucky.mean()), 4)
