"""Runs stage 1 once for each pair and seed, then stage 2 under each method. Finished runs are kept in a work folder."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.common.device import prepare_device
from benchmarks.common.methods import Method, method_of
from benchmarks.common.pretrained import load_tokenizer
from benchmarks.common.probe import fingerprint_of_run, probe
from benchmarks.common.results import Record, in_processes
from benchmarks.common.stamps import bears, stamp
from benchmarks.common.trainer import Trainer
from benchmarks.stages.methods import GRPO, METHODS, check_method
from benchmarks.stages.pairs import PAIRS, Pair, Start
from benchmarks.tasks.one_shot import SMOL
from benchmarks.tasks.start import keep_weights
from retain_grpo.util.files import check_writable, read_json, write_json

BENCHMARK = "stages"


@dataclass(frozen=True)
class Stages:
    """What all runs have in common. `model` is a hub name or a folder, and `changes` go into every recipe."""

    work: Path
    model: str = SMOL
    device: str = "cpu"
    changes: Mapping[str, Any] = field(default_factory=dict)

    def results(self, pairs: Sequence[str], methods: Sequence[Method], seeds: Sequence[int], processes: int) -> Record:
        """Measures what the work folder lacks, seed by seed, so that an interrupted run leaves whole seeds."""
        for pair in map(self._pair, pairs):
            for method in methods:
                check_method(method, pair.second_recipe)
            if pair.uses_pretrained_model:
                load_tokenizer(self.model)
        check_writable(self.work / "run.json")
        jobs = [(pair, seed) for seed in seeds for pair in pairs]
        compared = list(in_processes(partial(self._compare, methods), jobs, processes))
        return {
            "model": self.model if any(PAIRS[pair].uses_pretrained_model for pair in pairs) else None,
            "pairs": {pair: asdict(self._pair(pair)) for pair in pairs},
            "first_stages": [records[0] for records in compared],
            "runs": [run for records in compared for run in records[1:]],
        }

    def _pair(self, name: str) -> Pair:
        pair = PAIRS[name]
        first, second = (replace(recipe, **self.changes) for recipe in (pair.first_recipe, pair.second_recipe))
        return replace(pair, first_recipe=first, second_recipe=second)

    def _compare(self, methods: Sequence[Method], job: tuple[str, int]) -> list[Record]:
        """The record of stage 1 for one pair and seed, and then that of stage 2 under each method."""
        name, seed = job
        pair = self._pair(name)
        identity = {"pair": name, "seed": seed, "device": prepare_device(self.device)}
        if pair.uses_pretrained_model:
            start = Start.of_pretrained(pair, seed, self.device, self.model)
        else:
            start = Start.of_chain(pair, seed, self.device, self.work)
        watched = start.problem_sets()

        def path_of(stage: str, method: Method) -> Path:
            """The name holds a digest of all that decides the run, so that other settings or code never reuse it."""
            code = f"{fingerprint(GRPO):.6f} {fingerprint(method):.6f}"
            described = json.dumps([self.model, asdict(pair), dict(method.settings), code], sort_keys=True)
            return self.work / f"{name}_seed_{seed}_{stage}_{hashlib.sha256(described.encode()).hexdigest()[:12]}.json"

        def train(path: Path, what: str, method: Method, trainer: Trainer) -> None:
            print(f"{name}, seed {seed}: {what}", file=sys.stderr)
            trainer.run(method)
            write_json(path, identity | _record_of(method, trainer), indent=None)

        def first_stage() -> None:
            train(
                paths[0], "stage 1", GRPO, Trainer(start.policy, pair.first_recipe, seed, start.first.training, watched)
            )

        paths = [path_of("stage_1", GRPO), *(path_of(method.name, method) for method in methods)]
        for method, path in zip(methods, paths[1:], strict=True):
            if not path.exists():
                keep_weights(start.policy, paths[0].with_suffix(".pt"), first_stage)
                trainer = Trainer(
                    start.policy, pair.second_recipe, seed, start.second.training, watched, start.first.training
                )
                train(path, f"stage 2, {method.name} {method.settings or ''}", method, trainer)
        return [read_json(path) for path in paths]


def is_current(run: Record) -> bool:
    """Whether today's code computes what the code that measured this run did."""
    method = method_of(run, METHODS)
    return method is not None and bears(run, fingerprint(method))


@cache
def fingerprint(method: Method) -> float:
    """Of one way to train a stage."""
    return fingerprint_of_run(probe(method))


def _record_of(method: Method, trainer: Trainer) -> Record:
    curve = []
    for snapshot in trainer.snapshots:
        costs = snapshot.costs
        point = {
            "step": costs.rollouts // trainer.recipe.step_rollouts,
            "rollouts": costs.rollouts + costs.protecting_rollouts,
            "compute": round(costs.compute),
            "cpu_seconds": round(snapshot.seconds, 2),
        }
        curve.append(point | {name: round(float(rates.mean()), 5) for name, rates in snapshot.pass_rates.items()})
    return {
        "method": method.name,
        "settings": dict(method.settings),
        **stamp(fingerprint(method)),
        "costs": asdict(trainer.costs),
        "curve": curve,
        "pass_rates": {name: rates.round(4).tolist() for name, rates in trainer.snapshots[-1].pass_rates.items()},
    }
