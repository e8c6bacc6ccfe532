"""The pairs of tasks of the benchmark `stages`, each with the policy that stage 1 starts from."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.common.policy import Policy
from benchmarks.common.pretrained import load_policy, load_tokenizer
from benchmarks.common.problems import ProblemSet, Split
from benchmarks.common.recipe import Recipe
from benchmarks.tasks.chain import Chain
from benchmarks.tasks.one_shot import draw_split

# The limit is one more than the longest answer, so that no success hits it.
_ONE_SHOT = Recipe(96, 64, steps=24, batch_prompts=12, lr=3e-5, response_limit=6, curve_every=6)
_CHAIN = Recipe(512, 500, steps=160, batch_prompts=32, lr=2e-3)


@dataclass(frozen=True)
class Pair:
    """The tasks of stage 1 and stage 2, by name, and the size of each stage."""

    first: str
    second: str
    first_recipe: Recipe
    second_recipe: Recipe

    @property
    def uses_pretrained_model(self) -> bool:
        return self.first not in _PARITIES


_PARITIES = {"even operations": 0, "odd operations": 1}
PAIRS = {
    "products_sums": Pair("products", "sums", _ONE_SHOT, _ONE_SHOT),
    "sums_differences": Pair("sums", "differences", _ONE_SHOT, _ONE_SHOT),
    "chain": Pair("odd operations", "even operations", replace(_CHAIN, steps=96), _CHAIN),
}


@dataclass(frozen=True)
class Start:
    """What one pair starts from on one seed."""

    policy: Policy
    first: Split
    second: Split

    @classmethod
    def of_chain(cls, pair: Pair, seed: int, device: str, policies: Path) -> "Start":
        sizes = pair.first_recipe.training_prompts, pair.first_recipe.held_out_prompts
        splits = (Chain(parity=_PARITIES[task]).split(seed, *sizes) for task in (pair.first, pair.second))
        return cls(Chain().policy(seed, device, policies), *splits)

    @classmethod
    def of_pretrained(cls, pair: Pair, seed: int, device: str, model: str) -> "Start":
        """`model` is a hub name or a folder."""
        tokenizer = load_tokenizer(model)
        sizes = pair.first_recipe.training_prompts, pair.first_recipe.held_out_prompts
        splits = (draw_split(task, tokenizer, *sizes, seed) for task in (pair.first, pair.second))
        return cls(load_policy(model, torch.bfloat16).to(device), *splits)

    def problem_sets(self) -> dict[str, ProblemSet]:
        """By their names in a record's `pass_rates`."""
        problems = {
            "first": self.first.training,
            "second": self.second.training,
            "first_held_out": self.first.held_out,
            "second_held_out": self.second.held_out,
        }
        return {name: ProblemSet(each, self.policy.end) for name, each in problems.items()}
