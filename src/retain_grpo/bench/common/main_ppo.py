"""What the benchmarks that go through main_ppo share: models, a run's command, and sampled pass rates."""

import json
import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from retain_grpo.cpu.launch import QuickLauncher
from retain_grpo.demo.command import REWARD, spell
from retain_grpo.demo.reward import compute_score
from retain_grpo.demo.tiny_model import PASS_THROUGH_TEMPLATE, TinyModel
from retain_grpo.generation.interface import Request, Sampling, derive_seed
from retain_grpo.generation.transformers_engine import TransformersEngine, stop_token_ids
from retain_grpo.util.errors import RetainError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUT_N = 8
Examples = list[tuple[str, str]]  # (prompt, answer)


@dataclass(frozen=True)
class Recipe:
    """How one model is trained and judged."""

    batch: int
    response_tokens: int  # enough for an answer and its end, since a response that hits the limit is not kept
    samples: int  # per prompt, for a pass rate
    overrides: tuple[str, ...]


TINY = Recipe(batch=16, response_tokens=4, samples=128, overrides=("actor_rollout_ref.actor.use_dynamic_bsz=true",))
SMALL = Recipe(
    batch=8,
    response_tokens=6,
    samples=16,
    overrides=(
        f'actor_rollout_ref.model.custom_chat_template="{PASS_THROUGH_TEMPLATE}"',
        "actor_rollout_ref.actor.use_dynamic_bsz=true",
    ),
)


def line_ending_smol(folder: Path) -> Path:
    """A copy of SmolLM2 whose responses end at a line break, as the answers in its one-shot prompts do."""
    from huggingface_hub import snapshot_download

    downloaded = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    shutil.copytree(downloaded, folder, dirs_exist_ok=True)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    ends = [tokenizer.eos_token_id, *tokenizer.encode("\n"), *tokenizer.encode("\n\n")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


def pretrained_on_sums(examples: Examples, seed: int, rng: random.Random) -> TinyModel:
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


def base_overrides(recipe: Recipe, model: Path, prompts: Path, seed: int, steps: int, lr: float) -> list[str]:
    return [
        "+backend=cpu",
        f"actor_rollout_ref.model.path={spell(model)}",
        f"data.train_files={spell(prompts)}",
        "data.val_files=${data.train_files}",
        f"reward.custom_reward_function.path={REWARD}",
        f"data.train_batch_size={recipe.batch}",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={recipe.batch}",
        f"data.max_response_length={recipe.response_tokens}",
        f"actor_rollout_ref.actor.optim.lr={lr}",
        f"actor_rollout_ref.rollout.n={ROLLOUT_N}",
        f"actor_rollout_ref.rollout.seed={seed}",
        f"data.seed={seed}",
        "trainer.val_before_train=false",
        "trainer.total_epochs=1000",
        f"trainer.total_training_steps={steps}",
        *recipe.overrides,
    ]


def launch(launcher: QuickLauncher, overrides: Sequence[str], folder: Path) -> list[dict[str, Any]]:
    """Run main_ppo afresh in `folder`. Returns each step's metrics."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    log = folder / "verl.log"
    metrics = folder / "metrics.jsonl"
    own = [f"trainer.default_local_dir={spell(folder)}", "trainer.logger=[file]"]
    with launcher.main_ppo([*overrides, *own], log, VERL_FILE_LOGGER_PATH=str(metrics)) as process:
        if process.wait():
            raise RetainError(f"main_ppo failed. See {log}.")
    return [json.loads(line)["data"] for line in metrics.read_text().splitlines()]


def train(launcher: QuickLauncher, overrides: Sequence[str], folder: Path, steps: int) -> Path:
    """Returns the folder of the trained model."""
    saving = [f"trainer.save_freq={steps}", "actor_rollout_ref.actor.checkpoint.save_contents=[hf_model]"]
    launch(launcher, [*overrides, *saving], folder)
    return folder / f"global_step_{steps}" / "actor" / "huggingface"


def pass_counts(folder: Path, examples: Examples, recipe: Recipe, occasion: str) -> list[int]:
    """How many of `recipe.samples` responses to each prompt are right. One `occasion` gives one set of seeds."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    requests = [
        Request(
            tuple(tokenizer.encode(prompt, add_special_tokens=False)),
            tuple(derive_seed(occasion, prompt, sample) for sample in range(recipe.samples)),
            recipe.response_tokens,
        )
        for prompt, _ in examples
    ]
    groups = TransformersEngine(model, stop_token_ids(model, tokenizer)).generate(requests, Sampling())
    counts = []
    for group, (_, answer) in zip(groups, examples, strict=True):
        texts = [tokenizer.decode(sample.token_ids, skip_special_tokens=True) for sample in group]
        counts.append(int(sum(compute_score(text, answer) for text in texts)))
    return counts


def count_lost(before: Sequence[int], after: Sequence[int], samples: int) -> dict[str, int]:
    """Prompts that began at a pass rate of 0.9 or more, and those of them that ended at 0.5 or less."""
    mastered = np.divide(before, samples) >= 0.9
    return {
        "mastered_before": int(mastered.sum()),
        "forgotten": int((np.divide(after, samples)[mastered] <= 0.5).sum()),
    }
