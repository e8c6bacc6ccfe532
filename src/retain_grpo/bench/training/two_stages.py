"""Two stages through main_ppo itself, with stage 2 under GRPO alone and under `algorithm.protect_files`."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from retain_grpo.bench.common import main_ppo as runs
from retain_grpo.bench.stages.language_model import Policy
from retain_grpo.bench.stages.results import Record
from retain_grpo.bench.stages.tasks import PAIRS, STOP, Problem, draw_split
from retain_grpo.bench.training import exact_reward
from retain_grpo.cpu.launch import QuickLauncher
from retain_grpo.demo.command import spell
from retain_grpo.demo.task import write_prompts
from retain_grpo.util.errors import RetainError

FORMAT = "retain-grpo-training-stages"
VERSION = 1
# With batches this small, the other pair's second stage finds next to no reward.
PAIR = "products_sums"
METHODS = {"grpo": [], "protect_files": ["algorithm.protect_files={first}"]}
_OVERRIDES = (
    "algorithm.adv_estimator=grpo",
    "algorithm.skip_zero_advantage=true",
    "algorithm.pre_init_memory_bank=false",
    f"reward.custom_reward_function.path=pkg://{exact_reward.__name__}",
    "actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=bf16",
)


@dataclass(frozen=True)
class Recipe:
    """Every weight is trained, as verl does by default."""

    training_prompts: int = 48
    held_out_prompts: int = 64
    batch_prompts: int = 8
    first_steps: int = 12
    second_steps: int = 24
    lr: float = 3e-5


def run_through_main_ppo(methods: Sequence[str], seed: int, recipe: Recipe, work: Path) -> Record:
    """With the `first_stages` and `runs` of `bench stages`, but no curves or costs. `work` is a scratch folder."""
    if unknown := [method for method in methods if method not in METHODS]:
        raise RetainError(f"There is no method {unknown[0]!r}. Choose from {', '.join(METHODS)}.")
    disable_progress_bar()
    with QuickLauncher.started(OMP_NUM_THREADS=str(torch.get_num_threads())) as launcher:
        first_stage, *second_stages = _TwoStages(seed, work, recipe).records(launcher, methods or list(METHODS))
    shutil.rmtree(work)
    header = {"format": FORMAT, "version": VERSION, "model": runs.SMOL, "recipe": asdict(recipe)}
    return header | {"first_stages": [first_stage], "runs": second_stages}


class _TwoStages:
    def __init__(self, seed: int, work: Path, recipe: Recipe) -> None:
        self._identity: Record = {"pair": PAIR, "seed": seed}
        self._recipe = recipe
        self._work = work.absolute()
        self._model = runs.line_ending_smol(self._work / "model")
        self._tokenizer: Any = AutoTokenizer.from_pretrained(self._model)
        self._problems: dict[str, list[Problem]] = {}
        for stage, task in asdict(PAIRS[PAIR]).items():
            split = draw_split(task, self._tokenizer, recipe.training_prompts, recipe.held_out_prompts, seed)
            self._problems |= {stage: split.training, f"{stage}_held_out": split.held_out}
            write_prompts(self._file(stage), map(self._as_text, split.training), task)

    def records(self, launcher: QuickLauncher, methods: Sequence[str]) -> Iterator[Record]:
        """That of stage 1, and then one for each way to train stage 2."""
        first = self._train(launcher, "stage_1", self._model, "first", self._recipe.first_steps)
        # Responses must go on ending at a line break.
        shutil.copy(self._model / "generation_config.json", first)
        yield self._record("grpo", first)
        for method in dict.fromkeys(methods):
            own = [override.format(first=spell(self._file("first"))) for override in METHODS[method]]
            yield self._record(method, self._train(launcher, method, first, "second", self._recipe.second_steps, *own))

    def _as_text(self, problem: Problem) -> tuple[str, str]:
        return self._tokenizer.decode(problem.prompt), self._tokenizer.decode(problem.answer)

    def _file(self, stage: str) -> Path:
        return self._work / f"{stage}.parquet"

    def _train(self, launcher: QuickLauncher, name: str, model: Path, stage: str, steps: int, *own: str) -> Path:
        folder = self._work / name
        print(f"Training {name} for {steps} steps. Log: {folder / 'verl.log'}", file=sys.stderr)
        sizes = replace(runs.SMALL, batch=self._recipe.batch_prompts)
        base = runs.base_overrides(sizes, model, self._file(stage), self._identity["seed"], steps, self._recipe.lr)
        return runs.train(launcher, [*base, *_OVERRIDES, *own], folder, steps)

    def _record(self, method: str, model: Path) -> Record:
        (stop,) = self._tokenizer.encode(STOP, add_special_tokens=False)
        policy = Policy(AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16), stop)
        rates = {name: policy.recorded_rates(problems) for name, problems in self._problems.items()}
        return self._identity | {"method": method, "settings": {}, "pass_rates": rates}
