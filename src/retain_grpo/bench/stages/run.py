"""Runs stage 1 once for each pair and seed, then stage 2 under each method. Finished runs are kept in a work folder."""

import hashlib
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from retain_grpo.bench.stages.language_model import Policy
from retain_grpo.bench.stages.methods import Method
from retain_grpo.bench.stages.results import FORMAT, VERSION, Record
from retain_grpo.bench.stages.stage import Recipe, Stage
from retain_grpo.bench.stages.tasks import PAIRS, STOP, Split, draw_split
from retain_grpo.evaluation.models import ModelSource, locate_model
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer, check_writable, read_json, write_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Benchmark:
    """What all runs have in common. `model` is a hub name or a folder."""

    work: Path
    model: str = MODEL
    recipe: Recipe = field(default_factory=Recipe)

    def results(self, pairs: Sequence[str], methods: Sequence[Method], seeds: Sequence[int]) -> Record:
        """Measures what the work folder lacks, seed by seed, so that an interrupted run leaves whole seeds."""
        for method in methods:
            method.check_against(self.recipe)
        source = _plain_model(self.model)
        tokenizer = _tokenizer(source)
        check_writable(self.work / "run.json")
        disable_progress_bar()
        torch.set_num_threads(1)
        results: Record = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.model,
            "recipe": asdict(self.recipe),
            "first_stages": [],
            "runs": [],
        }
        for seed in seeds:
            for pair in pairs:
                comparison = _Comparison(self, source, tokenizer, pair, seed)
                first_stage = comparison.first_stage()
                results["first_stages"].append(first_stage)
                results["runs"] += [comparison.second_stage(method, first_stage) for method in methods]
        return results


def _plain_model(name: str) -> ModelSource:
    source = locate_model(name)
    if source.adapter or source.shards:
        raise RetainError(f"{name} is an adapter or a sharded checkpoint. Merge it into a plain model first.")
    return source


def _tokenizer(source: ModelSource) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(source.tokenizer)
    if len(tokenizer.encode(STOP, add_special_tokens=False)) != 1:
        raise RetainError(f"Responses end with a newline, which the tokenizer of {source.tokenizer} has no token for.")
    return tokenizer


class _Comparison:
    """One pair on one seed. In its records, `first` and `second` are pass rates on the tasks of stages 1 and 2."""

    def __init__(self, benchmark: Benchmark, source: ModelSource, tokenizer: Any, pair: str, seed: int) -> None:
        self._benchmark = benchmark
        self._recipe = benchmark.recipe
        self._identity: Record = {"pair": pair, "seed": seed}
        self._seed = seed
        self._source = source
        self._tokenizer = tokenizer
        self._first = self._split(PAIRS[pair].first)
        self._second = self._split(PAIRS[pair].second)
        self._weights = self._path("stage_1").with_suffix(".safetensors")

    def first_stage(self) -> Record:
        path = self._path("stage_1")
        if not (path.exists() and self._weights.exists()):
            self._announce("stage 1")
            policy = self._pretrained()
            stage = Stage(policy, self._recipe, self._first.training, [], self._seed)
            record = self._train(stage, Method.parse("grpo"), self._training_rates(policy))
            weights = {name: weight.detach() for name, weight in policy.trainable().items()}
            with atomic_writer(self._weights) as stream:
                stream.write(safetensors.torch.save(weights))
            write_json(path, record, indent=None)
        return read_json(path)

    def second_stage(self, method: Method, first_stage: Record) -> Record:
        path = self._path(method.name, method.settings)
        if not path.exists():
            self._announce(f"stage 2, {method.name} {method.settings or ''}")
            policy = self._pretrained()
            policy.model.load_state_dict(safetensors.torch.load_file(self._weights), strict=False)
            stage = Stage(policy, self._recipe, self._second.training, self._first.training, self._seed)
            write_json(path, self._train(stage, method, first_stage["pass_rates"]), indent=None)
        return read_json(path)

    def _train(self, stage: Stage, method: Method, rates: dict[str, list[float]]) -> Record:
        """`rates` are the training prompts' pass rates at the start. Measuring pass rates is not counted as time."""
        curve = []
        cpu_seconds = 0.0
        steps = method.steps(stage)
        for step in range(self._recipe.steps + 1):
            started = time.process_time()
            next(steps)
            cpu_seconds += time.process_time() - started
            if step % self._recipe.curve_every == 0 or step == self._recipe.steps:
                rates = self._training_rates(stage.policy) if step else rates
                means = {task: round(float(np.mean(rates[task])), 5) for task in ("first", "second")}
                spent = stage.costs.rollouts + stage.costs.protecting_rollouts
                curve.append({"step": step, "rollouts": spent, "cpu_seconds": round(cpu_seconds, 2), **means})
        held_out = {
            "first_held_out": stage.policy.recorded_rates(self._first.held_out),
            "second_held_out": stage.policy.recorded_rates(self._second.held_out),
        }
        return self._identity | {
            "method": method.name,
            "settings": method.settings,
            "costs": asdict(stage.costs),
            "curve": curve,
            "pass_rates": rates | held_out,
        }

    def _training_rates(self, policy: Policy) -> dict[str, list[float]]:
        return {
            "first": policy.recorded_rates(self._first.training),
            "second": policy.recorded_rates(self._second.training),
        }

    def _split(self, task: str) -> Split:
        recipe = self._recipe
        return draw_split(task, self._tokenizer, recipe.training_prompts, recipe.held_out_prompts, self._seed)

    def _pretrained(self) -> Policy:
        model = AutoModelForCausalLM.from_pretrained(self._source.weights, dtype=torch.bfloat16)
        (stop,) = self._tokenizer.encode(STOP, add_special_tokens=False)
        return Policy(model, stop, self._recipe.frozen_share)

    def _path(self, name: str, settings: dict[str, float] | None = None) -> Path:
        """The name holds a digest of all that decides the run, so that other settings never reuse it."""
        described = json.dumps([VERSION, self._benchmark.model, asdict(self._recipe), settings], sort_keys=True)
        digest = hashlib.sha256(described.encode()).hexdigest()[:12]
        return self._benchmark.work / f"{self._identity['pair']}_seed_{self._seed}_{name}_{digest}.json"

    def _announce(self, what: str) -> None:
        print(f"{self._identity['pair']}, seed {self._seed}: {what}", file=sys.stderr)
