"""The model and the examples that each task of the benchmark `training` starts from."""

import random
import string
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.common.main_ppo import MainPpo
from benchmarks.common.recipe import Recipe
from benchmarks.common.transformer import END
from benchmarks.tasks.chain import Chain
from benchmarks.tasks.path import Path as PathTask
from benchmarks.training import path_reward
from benchmarks.training.as_gpt2 import as_gpt2
from retain_grpo.demo.task import PRODUCTS
from retain_grpo.demo.tiny_model import TinyModel
from retain_grpo.util.types import Ints

Examples = list[tuple[str, str]]  # (prompt, answer)
_CHAIN_CHARACTERS = f"{string.digits}_{string.ascii_letters}"  # by token: the values, END, the operations


def start_of(task: str, recipe: Recipe, seed: int, main_ppo: MainPpo) -> tuple[Path, Examples]:
    """One seed's model, and its training examples followed by the held-out ones."""
    rng = random.Random(seed)
    size = recipe.training_prompts + recipe.held_out_prompts
    if task == "products":
        return main_ppo.line_ending_smol(), rng.sample(PRODUCTS, size)
    if task == "chain":
        split = Chain().split(seed, recipe.training_prompts, recipe.held_out_prompts)
        examples = [_chain_as_text(each.prompt, *each.answers) for each in split.training + split.held_out]
        tiny = TinyModel(seed, width=48)
        tiny.teach(list(map(_chain_as_text, prompts, responses)) for prompts, responses, _ in Chain().lessons(seed))
    elif task == "path":
        split = PathTask().split(seed, recipe.training_prompts, recipe.held_out_prompts)
        prompts = [problem.prompt for problem in split.training + split.held_out]
        examples = [(path_reward.as_text(prompt), f"{seed} {prompt[0]} {prompt[1]}") for prompt in prompts]
        # The same lessons leave the tiny Llama at a random walk's pass rate, so this is the task's own policy.
        tiny = TinyModel(seed, alphabet=path_reward.CHARACTERS)
        token_ids = [*tiny.tokenizer.encode(path_reward.CHARACTERS), tiny.tokenizer.eos_token_id]
        tiny.model = as_gpt2(PathTask().policy(seed, "cpu", main_ppo.scratch), token_ids, len(tiny.tokenizer))
    else:
        examples = [(f"{a:02}+{b:02}=", f"{a + b:03}") for a in range(100) for b in range(100)]
        rng.shuffle(examples)
        tiny = _pretrained_on_sums(examples[size:], seed, rng)
    model = main_ppo.scratch / f"model_{seed}"
    tiny.save(model)
    return model, examples[:size]


def _chain_as_text(prompt: Sequence[int] | Ints, response: Sequence[int] | Ints) -> tuple[str, str]:
    """Such as `("bak_____7", "304")`."""
    return "".join(_CHAIN_CHARACTERS[token] for token in prompt), "".join(str(each) for each in response if each != END)


def _pretrained_on_sums(examples: Examples, seed: int, rng: random.Random) -> TinyModel:
    """As in the retention benchmark: sums with a carry are rare, and training stops at pass@1 0.4."""
    tiny = TinyModel(seed)
    probe = examples[:256]
    lessons = examples[256:]
    weights = np.cumsum([0.1 if int(prompt[1]) + int(prompt[4]) > 9 else 1.0 for prompt, _ in lessons]).tolist()
    for _ in range(1000):
        tiny.teach(rng.choices(lessons, cum_weights=weights, k=64) for _ in range(10))
        with torch.no_grad():
            if tiny.log_probability(probe).exp().mean() >= 0.4:
                return tiny
    raise RuntimeError("Pretraining did not reach pass@1 0.4 in 10,000 steps.")
