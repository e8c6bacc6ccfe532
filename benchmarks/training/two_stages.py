"""`bench training-stages`: two stages through main_ppo, the second under GRPO alone and under `protect_files`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from benchmarks.common.main_ppo import Job, MainPpo
from benchmarks.common.pretrained import load_tokenizer
from benchmarks.common.recipe import Recipe
from benchmarks.common.results import Record
from benchmarks.stages.pairs import Pair, Start
from benchmarks.tasks.one_shot import SMOL
from benchmarks.training import exact_reward
from retain_grpo.demo.command import spell
from retain_grpo.demo.task import write_prompts
from retain_grpo.util.errors import RetainError

BENCHMARK = "training-stages"
# With batches this small, the other pair's second stage finds next to no reward.
PAIR = "products_sums"
METHODS = ("grpo", "protect_files")
_RECIPE = Recipe(48, 64, steps=24, batch_prompts=8, lr=3e-5, response_limit=6)
_OVERRIDES = (
    "algorithm.adv_estimator=grpo",
    "algorithm.skip_zero_advantage=true",
    "algorithm.pre_init_memory_bank=false",
    f"reward.custom_reward_function.path=pkg://{exact_reward.__name__}",
    "actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=bf16",
)


def run_two_stages(methods: Sequence[str], seed: int, lr: float | None) -> Record:
    """The `first_stages` and `runs` of `bench stages`, with no curves or costs. Every weight is trained."""
    if unknown := [method for method in methods if method not in METHODS]:
        raise RetainError(f"There is no method {unknown[0]!r}. Choose from {', '.join(METHODS)}.")
    recipe = _RECIPE if lr is None else replace(_RECIPE, lr=lr)
    pair = Pair("products", "sums", replace(recipe, steps=12), recipe)

    def record(method: str, model: Path) -> Record:
        trained = Start.of_pretrained(pair, seed, "cpu", str(model))
        rates = {
            name: each.pass_rates(trained.policy).round(4).tolist() for name, each in trained.problem_sets().items()
        }
        return {"pair": PAIR, "seed": seed, "method": method, "settings": {}, "pass_rates": rates}

    with MainPpo.started(torch.get_num_threads()) as main_ppo:
        model = main_ppo.line_ending_smol()
        first_file, second_file = _write_prompts(pair, seed, model, main_ppo.scratch)
        first = main_ppo.train(Job(model, first_file, pair.first_recipe, seed), _OVERRIDES, "stage_1")
        runs = []
        for method in dict.fromkeys(methods or METHODS):
            protecting = [f"algorithm.protect_files={spell(first_file)}"] if method == "protect_files" else []
            trained = main_ppo.train(Job(first, second_file, pair.second_recipe, seed), [*_OVERRIDES, *protecting])
            runs.append(record(method, trained))
        return {"model": SMOL, "pairs": {PAIR: asdict(pair)}, "first_stages": [record("grpo", first)], "runs": runs}


def _write_prompts(pair: Pair, seed: int, model: Path, folder: Path) -> list[Path]:
    """The training file of each stage."""
    start = Start.of_pretrained(pair, seed, "cpu", str(model))
    decode = load_tokenizer(str(model)).decode
    paths = []
    for task, split in ((pair.first, start.first), (pair.second, start.second)):
        paths.append(folder / f"{task}.parquet")
        write_prompts(paths[-1], [(decode(each.prompt), decode(each.answers[0])) for each in split.training], task)
    return paths
