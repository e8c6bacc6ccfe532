"""The memory of a run at a real run's size, beside one with a tenth of the prompts.

It is the product's `MemoryRun` on verl's config, dataset and loader. Random tokens stand in for the rollouts, and
constant log-probabilities for the actor, so all the time and memory that are measured are ours.
"""

import resource
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import verl
from hydra import compose, initialize_config_dir
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.ppo.utils import create_rl_dataset, create_rl_sampler
from verl.utils.dataset.rl_dataset import collate_fn

from benchmarks.speed.measurement import Measurement
from retain_grpo.core.kept import KeptResponse
from retain_grpo.data.prompts import KEY_COLUMN
from retain_grpo.demo.command import REWARD, spell
from retain_grpo.demo.task import write_prompts
from retain_grpo.demo.tiny_model import TinyModel
from retain_grpo.store import checkpoint
from retain_grpo.training.config.checks import checked_options
from retain_grpo.training.run import MemoryRun
from retain_grpo.training.step.actor_batch import AddedRow, BatchShape
from retain_grpo.training.step.micro_batches import Cut
from retain_grpo.training.step.protocol import RowSummary
from retain_grpo.training.step.rollouts import Rollouts
from retain_grpo.util.types import Floats

_BATCH = 512
_N = 16
_PROMPT_TOKENS = 200
_RESPONSE_TOKENS = 15_800
_VOCABULARY = 151_000
_RETAINED = 10
_STEPS = 20  # with no save. A quarter of the large store is replaced, so each run frees tokens at least once
_SAVES = 16  # the first `_RETAINED` of them come before rotation begins


class _Actor:
    """A batch in which every row has an advantage, and a policy under which every anchor has slipped."""

    shape = BatchShape(mini_batch=_BATCH * _N, update=Cut(ranks=8), scoring=Cut(ranks=8))

    def __init__(self, step: int) -> None:
        self._log_prob = -1.0 - step

    def summary(self) -> RowSummary:
        ones = np.ones(_BATCH * _N, dtype=np.int64)
        tokens = _PROMPT_TOKENS + _RESPONSE_TOKENS
        return RowSummary(ones > 0, tokens * ones, _RESPONSE_TOKENS * ones, np.ones(len(ones)), np.zeros(len(ones)))

    def score(self, rows: Sequence[AddedRow]) -> list[Floats]:
        return [np.full(len(row.response_mask), self._log_prob) for row in rows]


class _Training:
    """Stands in for verl's trainer, under +preset=anchor with pre-init. Each group has a success, which is kept."""

    def __init__(self, scratch: Path, prompts: int) -> None:
        self.folder = scratch / f"run_of_{prompts}"
        self.step = 0
        self._rng = np.random.default_rng(0)
        self._tokenizer = TinyModel(seed=0).tokenizer
        self._response = np.append(
            self._rng.integers(_VOCABULARY, size=_RESPONSE_TOKENS - 1), self._tokenizer.eos_token_id
        )
        data = scratch / f"{prompts}.parquet"
        write_prompts(data, [(f"{number:06}=", "mixed") for number in range(prompts)])
        overrides = [
            "+preset=anchor",
            "algorithm.pre_init_memory_bank=true",
            "algorithm.anchor_row_share=0.125",
            "algorithm.keep_max_luck=null",  # every prompt has the same gold answer
            f"actor_rollout_ref.model.path={spell(scratch / 'model')}",
            f"actor_rollout_ref.rollout.n={_N}",
            f"reward.custom_reward_function.path={REWARD}",
            f"data.train_files={spell(data)}",
            f"data.train_batch_size={_BATCH}",
            f"data.max_prompt_length={_PROMPT_TOKENS}",
            f"data.max_response_length={_RESPONSE_TOKENS}",
            "data.filter_overlong_prompts=false",
            "data.seed=0",
            f"trainer.default_local_dir={spell(self.folder)}",
            f"trainer.max_actor_ckpt_to_keep={_RETAINED}",
        ]
        with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
            self._config = compose("ppo_trainer", overrides)
        self._dataset = create_rl_dataset([str(data)], self._config.data, self._tokenizer, None)

    def launch(self) -> None:
        """Start, or resume from the latest save."""
        self.run = MemoryRun(self._config, checked_options(self._config, v1=True), self._dataset, self._tokenizer)
        sampler = create_rl_sampler(self._config.data, self._dataset)
        stock = StatefulDataLoader(self._dataset, _BATCH, sampler=sampler, collate_fn=collate_fn, drop_last=True)
        self._batches = chain.from_iterable(repeat(self.run.loader_for(stock)))

        def generate(chunks: Iterable[list[dict[str, Any]]], _samples: int) -> Iterator[Rollouts]:
            return (self._roll_out([row[KEY_COLUMN] for row in rows]) for rows in chunks)

        self.run.begin(self.step, generate)

    def train(self) -> float:
        """Take a step, and return the CPU seconds of our part."""
        self.step += 1
        rollouts = self._roll_out(next(self._batches)[KEY_COLUMN])
        started = time.process_time()
        self.run.plan(self.run.observe(self.step, rollouts, _BATCH), _Actor(self.step))
        return time.process_time() - started

    def save(self) -> float:
        """Save, and return the CPU seconds."""
        started = time.process_time()
        self.run.save(self.step, self._save_as_verl)
        return time.process_time() - started

    def _roll_out(self, prompts: Sequence[str]) -> Rollouts:
        def fetch(rows: list[int]) -> list[KeptResponse | None]:
            prompts = self._rng.integers(_VOCABULARY, size=(len(rows), _PROMPT_TOKENS))  # so each record is new
            return [KeptResponse.of(prompt, self._response) for prompt in prompts]

        keys = [key for key in prompts for _ in range(_N)]
        return Rollouts(keys, np.resize([0.0, 1.0], len(keys)), [{}] * len(keys), fetch)

    def _save_as_verl(self) -> None:
        (checkpoint.folder_of(self.folder, self.step) / "actor").mkdir()
        shutil.rmtree(checkpoint.folder_of(self.folder, self.step - _RETAINED) / "actor", ignore_errors=True)
        (self.folder / checkpoint.MARKER_FILE).write_text(str(self.step))


def measure_large_run(prompts: int) -> list[Measurement]:
    """Call it in a new process, whose peak memory is then this run's. It takes 0.35 MB of disk for each prompt."""
    with TemporaryDirectory() as name:
        scratch = Path(name)
        TinyModel(seed=0).save(scratch / "model")
        return list(_compare(_Training(scratch, prompts), _Training(scratch, prompts // 10), prompts))


def _compare(large: _Training, small: _Training, prompts: int) -> Iterator[Measurement]:
    process = psutil.Process()
    before = process.memory_info().rss
    for work in (large.launch, large.train, large.train, large.save, large.train):  # step 1 scores the whole store
        work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    assert len(large.run.memory.kept) == prompts, "the figures are for a full store"
    store = large.run.memory.kept.nbytes / 1e6
    size = f"{prompts:,} prompts of {_PROMPT_TOKENS + _RESPONSE_TOKENS:,} tokens"
    yield Measurement(f"Our peak memory in the driver, {size}", peak / 1e6, "the store", store, "MB")

    for work in (small.launch, small.train, small.train, small.save, small.train):
        work()
    steps = [(large.train(), small.train()) for _ in range(_STEPS)]
    ours, peer = (1000 * np.mean(steps, axis=0)).tolist()  # a few steps also free tokens, so pairs are not alike
    yield Measurement(f"Our part of a step of {_BATCH} × {_N} rollouts there", ours, "a tenth of the prompts", peer)

    saves = []
    for _ in range(_SAVES):
        large.train()
        small.train()
        saves.append((large.save(), small.save()))
    for when, part in (("before rotation", saves[1 : _RETAINED - 1]), ("with rotation", saves[_RETAINED:])):
        of_large, of_small = zip(*part, strict=True)
        what = f"A save that follows one step there, {when}"
        yield Measurement.paired(what, of_large, "a tenth of the prompts", of_small)

    large.run.finish(large.step)
    before = process.io_counters().read_chars
    large.launch()
    yield Measurement(
        "Read by a resume there", (process.io_counters().read_chars - before) / 1e6, "the store", store, "MB"
    )
