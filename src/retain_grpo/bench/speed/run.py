"""What the memory costs, as ratios to peers that are timed in turn with it, on one thread."""

import json
import platform
import sys
import tempfile
import tracemalloc
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.trainer.ppo.core_algos import get_adv_estimator_fn

from retain_grpo.bank import PromptMemoryBank
from retain_grpo.bench.common.main_ppo import SMOL
from retain_grpo.bench.speed import plan as speed_plan
from retain_grpo.bench.speed import steps as speed_steps
from retain_grpo.bench.speed import storage
from retain_grpo.bench.speed.timing import Measurement, median_ms
from retain_grpo.core.bank import Entries
from retain_grpo.core.baseline import ema_terms
from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.schedule import PromptScheduler
from retain_grpo.core.settings import MemorySettings
from retain_grpo.demo.task import PRODUCTS
from retain_grpo.generation.interface import Request, Sampling
from retain_grpo.generation.transformers_engine import TransformersEngine, stop_token_ids
from retain_grpo.training.step.estimator import EmaEstimator
from retain_grpo.util.errors import RetainError

FORMAT = "retain-grpo-speed"
VERSION = 1
_PROMPTS = 1024
_GROUP = 8
_TOKENS = 1024
_MILLION = 1_000_000


def _filled_bank(size: int) -> PromptMemoryBank:
    rng = np.random.default_rng(0)
    bank = PromptMemoryBank()
    keys = [f"openai/gsm8k|{index}|{index * 0x9E3779B97F4A7C15 % 2**64:016x}" for index in range(size)]
    bank.put(keys, Entries(rng.random(size), rng.integers(0, 9, size) / 8, rng.integers(1, 40, size)))
    return bank


def _estimator() -> Iterator[Measurement]:
    rng = np.random.default_rng(0)
    rows = _PROMPTS * _GROUP
    lengths = torch.from_numpy(rng.integers(1, _TOKENS + 1, rows))
    mask = (torch.arange(_TOKENS) < lengths[:, None]).long()
    rewards = torch.zeros(rows, _TOKENS)
    rewards[torch.arange(rows), lengths - 1] = torch.from_numpy(rng.integers(0, 2, rows)).float()
    index = np.repeat(np.array([str(uuid.uuid4()) for _ in range(_PROMPTS)], dtype=object), _GROUP)

    def verl_step(name: str) -> Callable[[], object]:
        return lambda: get_adv_estimator_fn(name)(token_level_rewards=rewards, response_mask=mask, index=index)

    def our_step(bank_size: int) -> Callable[[], object]:
        bank = _filled_bank(bank_size)
        memory = PromptMemory(bank, list(bank), MemorySettings())

        def step() -> object:
            drawn = rng.choice(bank_size, _PROMPTS, replace=False).repeat(_GROUP).tolist()
            # Fresh strings, as they arrive from verl's queue: each must be hashed.
            keys = "\n".join(str(memory.scheduler.keys[position]) for position in drawn).split("\n")
            observation = memory.observe(Rewards.of(keys, rewards.sum(dim=-1).numpy()), lambda _: [])
            terms = ema_terms(bank.settings, observation.rewards, observation.groups)
            with EmaEstimator(terms, [[row] for row in range(rows)]).registered():
                return verl_step("ema_grpo")()

        return step

    small, large, grpo, vectorized = median_ms(
        15, our_step(10_000), our_step(_MILLION), verl_step("grpo"), verl_step("grpo_vectorized")
    )
    yield Measurement("Estimator with bank update", small, "grpo", grpo, 1 / 4)
    yield Measurement("Estimator with bank update", small, "grpo_vectorized", vectorized, 1.3)
    yield Measurement("The same, 1,000,000 prompts in the bank", large, "10,000 prompts", small, 1.5)


def _bank() -> Iterator[Measurement]:
    bank = _filled_bank(_MILLION)
    entries = bank.entries(list(bank))
    columns = (entries.mean.tolist(), entries.initial_mean.tolist(), entries.visits.tolist())
    plain = dict(zip(bank, zip(*columns, strict=True), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        ours = Path(folder, "bank.json")
        theirs = Path(folder, "plain.json")
        saving = median_ms(2, lambda: bank.save(ours), lambda: theirs.write_text(json.dumps(plain)))
        loading = median_ms(2, lambda: PromptMemoryBank.load(ours), lambda: json.loads(theirs.read_text()))
        tracemalloc.start()
        loaded = PromptMemoryBank.load(ours)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    yield Measurement(f"Memory of {len(loaded):,} prompts", held / 1e6, "limit", 250, 1, unit="MB")
    yield Measurement("Saving them", saving[0], "json.dumps", saving[1], 3)
    yield Measurement("Loading them", loading[0], "json.loads", loading[1], 3)


def _sampler() -> Iterator[Measurement]:
    bank = _filled_bank(_MILLION)
    scheduler = PromptScheduler(bank, list(bank), MemorySettings(degradation_gamma=2.0))
    weights = torch.from_numpy(scheduler.weights).float()
    ours, peer = median_ms(15, lambda: scheduler.draw(_PROMPTS), lambda: torch.multinomial(weights, _PROMPTS))
    yield Measurement("Drawing 1,024 of 1,000,000 prompts", ours, "torch.multinomial", peer, 1)


def _generation() -> Iterator[Measurement]:
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    engine = TransformersEngine(model, stop_token_ids(model, tokenizer))
    batch = tokenizer([p for p, _ in PRODUCTS[::25]])
    requests = [Request(tuple(ids), tuple(range(_GROUP)), 5) for ids in batch["input_ids"]]
    padded = tokenizer.pad(batch, return_tensors="pt")
    ours, peer = median_ms(
        2,
        lambda: engine.generate(requests, Sampling()),
        lambda: model.generate(**padded, do_sample=True, top_k=0, num_return_sequences=_GROUP, max_new_tokens=5),
    )
    yield Measurement("SmolLM2-135M, 8 prompts × 8 short answers", ours, "generate", peer, 1 / 1.7)


_PARTS: dict[str, Callable[[], Iterator[Measurement]]] = {
    "estimator": _estimator,
    "bank": _bank,
    "sampler": _sampler,
    "generation": _generation,
    "plan": speed_plan.plan,
    "storage": storage.measure_storage,
    "pre_init": speed_plan.pre_init,
    "step": speed_steps.hooks,
    "skipping": speed_steps.skipping,
}


def run_speed(only: Sequence[str], earlier_source: Path | None = None) -> dict[str, Any]:
    """`earlier_source` is the `src` folder of an earlier commit. It adds the part `back_end`."""
    parts = dict(_PARTS)
    if earlier_source is not None:
        if not (earlier_source / "retain_grpo").is_dir():
            raise RetainError(f"--earlier_source must be the src folder of a checkout, not {earlier_source}.")
        parts["back_end"] = partial(speed_steps.back_end, earlier_source)
    if not set(only) <= set(parts):
        raise RetainError(f"--only takes some of: {', '.join(_PARTS)}; and back_end, with --earlier_source.")
    torch.set_num_threads(1)
    measurements = []
    for name in only or parts:
        print(f"Measuring: {name}", file=sys.stderr)
        measurements += [asdict(found) | {"ratio": found.ours / found.peer} for found in parts[name]()]
    machine = {"architecture": platform.machine(), "python": platform.python_version(), "torch": torch.__version__}
    return {"format": FORMAT, "version": VERSION, "machine": machine, "measurements": measurements}
