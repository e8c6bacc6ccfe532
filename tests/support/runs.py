"""Runs the real main_ppo on the CPU back end, and checks what it did against the oracle."""

import json
import shutil
import statistics
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from retain_grpo import PromptMemoryBank
from retain_grpo.cpu.launch import supervised

N = 4
TIME_LIMIT = 600
SAVE_WEIGHTS = "actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]"
# With its usual epsilon, Adam turns the rounding error of a gradient near 0 into a whole step.
STEADY_ADAM = "actor_rollout_ref.actor.optim.override_optimizer_config={eps: 1e-4}"
SEPARATE_ASYNC = [
    "trainer.v1.trainer_mode=separate_async",
    "actor_rollout_ref.rollout.nnodes=1",
    "actor_rollout_ref.rollout.checkpoint_engine.backend=file",
]


def base_overrides(model, data, folder):
    return [
        "+backend=cpu",
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.model.external_lib=support.probe",
        f"data.train_files={data}",
        f"data.val_files={data}",
        "reward.custom_reward_function.path=pkg://support.scripted",
        "data.train_batch_size=4",
        "data.max_prompt_length=8",
        "data.max_response_length=3",
        "data.seed=1",
        f"actor_rollout_ref.rollout.n={N}",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "actor_rollout_ref.actor.optim.lr=1e-2",
        "trainer.val_before_train=false",
        "trainer.save_freq=1",
        "trainer.logger=[console,file]",
        f"trainer.default_local_dir={folder}/checkpoints",
        f"trainer.rollout_data_dir={folder}/rollouts",
    ]


def output_of(command, variables, folder=None, time_limit=TIME_LIMIT):
    """Run a command that must succeed, and end whatever it started. Returns its stdout and stderr together."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": folder}
    with supervised(list(map(str, command)), variables, **options) as process:
        said = process.communicate(timeout=time_limit)[0]
    assert process.returncode == 0, said[-6000:]
    return said


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@dataclass
class ActorRow:
    """A row as the actor's update got it. `counted` is what it adds to the loss's denominator."""

    prompt: str
    response: str
    prompt_ids: list
    response_ids: list
    counted: int
    response_mask: list
    advantages: list
    old_log_probs: list
    ref_log_prob: list | None = None
    # Their last bit depends on which requests the sampler happened to batch.
    rollout_log_probs: list | None = field(default=None, compare=False)
    rollout_is_weights: list | None = None

    @property
    def advantage(self):
        (advantage,) = {value for value, counted in zip(self.advantages, self.response_mask, strict=True) if counted}
        return advantage

    @property
    def tokens(self):
        return len(self.prompt_ids) + len(self.response_ids)

    @property
    def kl(self):
        pairs = zip(self.old_log_probs, self.ref_log_prob or self.old_log_probs, self.response_mask, strict=True)
        return sum((old - ref) * counted for old, ref, counted in pairs)

    @torch.no_grad()
    def log_probs_under(self, model, temperature=1.0):
        ids = torch.tensor([*self.prompt_ids, *self.response_ids])
        log_probs = (model(ids[None]).logits[0, :-1] / temperature).log_softmax(dim=-1)
        return log_probs.gather(1, ids[1:, None])[len(self.prompt_ids) - 1 :, 0]


class Run:
    def __init__(self, launcher, model, tokenizer, data, folder, overrides):
        self.launcher, self.model, self.tokenizer, self.data = launcher, model, tokenizer, data
        self.folder, self.overrides = Path(folder), list(overrides)
        self.folder.mkdir(exist_ok=True)
        self.checkpoints = self.folder / "checkpoints"

    @property
    def variables(self):
        return {"PROBE_FOLDER": str(self.folder), "VERL_FILE_LOGGER_PATH": str(self.folder / "metrics.jsonl")}

    def _start(self, extra, variables):
        overrides = [*base_overrides(self.model, self.data, self.folder), "algorithm.adv_estimator=ema_grpo"]
        return self.launcher.main_ppo(
            [*overrides, *self.overrides, *extra], self.folder / "verl.log", **self.variables, **variables
        )

    def train(self, *extra, status=0, **variables):
        with self._start(extra, variables) as process:
            assert process.wait(TIME_LIMIT) == status, self.log[-6000:]
        return self

    def train_until_it_hangs_then_kill(self, once=lambda: True, **variables):
        marker, deadline = self.folder / "hanging", time.monotonic() + TIME_LIMIT
        with self._start([], variables) as process:  # leaving sends SIGKILL to every process
            while not (marker.exists() and once()):
                assert process.poll() is None and time.monotonic() < deadline, self.log[-6000:]
                time.sleep(0.1)
        marker.unlink()

    def forget_records(self):
        """Of rollouts and updates, so that `steps` and `actor_rows` are of the next launch in this folder alone."""
        shutil.rmtree(self.folder / "rollouts")
        for path in self.folder.glob("actor_*.jsonl"):
            path.unlink()

    def launched_by(self, launcher):
        """The same run, in the same folder."""
        return Run(launcher, self.model, self.tokenizer, self.data, self.folder, self.overrides)

    def sibling(self, name):
        return Run(self.launcher, self.model, self.tokenizer, self.data, self.folder.with_name(name), self.overrides)

    def resumed_at(self, step, *extra, name=None):
        start = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={self.checkpoints}/global_step_{step}"]
        return self.sibling(name or f"from_{step}").train(*start, *extra)

    @property
    def log(self):
        return (self.folder / "verl.log").read_text(errors="replace")

    @property
    def metrics(self):
        logged = {record["step"]: record["data"] for record in _lines(self.folder / "metrics.jsonl")}
        assert logged, "verl logged no metrics"
        return logged

    @property
    def steps(self):
        steps = sorted(int(path.stem) for path in (self.folder / "rollouts").glob("*.jsonl"))
        assert steps, "verl dumped no rollouts"
        return steps

    @property
    def history(self):
        return pd.read_parquet(self.checkpoints / "prompt_history")

    @property
    def prompts(self):
        return pd.read_parquet(self.checkpoints / "prompt_history" / "_prompts.parquet")

    def bank_path(self, step):
        return self.checkpoints / f"global_step_{step}" / "prompt_memory_bank.json"

    def scored(self):
        """(prompt, reward) for each call of the reward function that returned, pre-init first."""
        return _lines(self.folder / "rewards.jsonl")

    def rollouts(self, step):
        """(prompt, response, reward), from verl's own dump."""
        rows = _lines(self.folder / "rollouts" / f"{step}.jsonl")
        return [(row["input"], row["output"], row["score"]) for row in rows if not row.get("uid", "").startswith("pad")]

    def micro_batch_sizes(self):
        """The numbers of rows that the workers put into a static micro-batch of an update."""
        return set(_lines(self.folder / "micro_batch_rows.jsonl"))

    def mini_batches(self, step):
        """The rows of each optimiser step of this step's update, over all ranks."""
        return self.update(self.steps.index(step))

    def update(self, number):
        """Likewise, by the update's number from 0, since `separate_async` may make several in a step.

        The loss, `token-mean`, divides by a mini-batch's tokens. So a replay's advantages are given as they weigh:
        as those that would have the same gradient in a mini-batch of the update's mean size.
        """
        ranks = [_lines(path)[number] for path in sorted(self.folder.glob("actor_*.jsonl"))]
        steps = [[self._actor_row(row) for part in parts for row in part] for parts in zip(*ranks, strict=True)]
        tokens = [sum(row.counted for row in rows) for rows in steps]
        for rows, own_tokens in zip(steps, tokens, strict=True):
            for row in rows:
                if not row.counted and any(row.advantages):
                    row.advantages = [value * statistics.mean(tokens) / own_tokens for value in row.advantages]
        return steps

    def _actor_row(self, row):
        texts = (self.tokenizer.decode(row[name], skip_special_tokens=True) for name in ("prompt_ids", "response_ids"))
        return ActorRow(*texts, **row)

    def actor_rows(self, step):
        """The rows of the step's update that are trained on, and how many others were padding."""
        rows = [row for mini_batch in self.mini_batches(step) for row in mini_batch]
        padding = [row for row in rows if not any(row.response_mask)]
        assert not any(any(row.advantages) for row in padding)
        return [row for row in rows if any(row.response_mask)], len(padding)

    def real_and_replayed(self, step):
        """The actor's rows, where replays add rows. The real ones are exactly those of verl's own dump."""
        rows, _ = self.actor_rows(step)
        real = [row for row in rows if row.counted]
        assert Counter((row.prompt, row.response) for row in real) == Counter(each[:2] for each in self.rollouts(step))
        assert all(row.counted == len(row.response_ids) for row in real)
        return real, [row for row in rows if not row.counted]

    def weights(self, step):
        """Needs `actor.checkpoint.save_contents` to hold `hf_model`."""
        return load_file(self.checkpoints / f"global_step_{step}" / "actor" / "huggingface" / "model.safetensors")

    def policy(self, step, model_class=AutoModelForCausalLM):
        """The model after this step. verl saves it in float32, with a config that says bfloat16."""
        return model_class.from_pretrained(self.checkpoints / f"global_step_{step}/actor/huggingface", dtype="float32")

    def assert_bank_matches(self, oracle, step):
        prompts = self.prompts
        bank, text_of = PromptMemoryBank.load(self.bank_path(step)), dict(zip(prompts.key, prompts.text, strict=True))
        assert {text_of[key]: bank.visits(key) for key in bank} == oracle.visits
        for read, expected in ((bank.mean, oracle.mu), (bank.initial_mean, oracle.mu0)):
            assert {text_of[key]: read(key) for key in bank} == pytest.approx(
                {key: float(mu) for key, mu in expected.items()}, abs=1e-12
            )

    def assert_follows(self, oracle, steps=None, kl_coef=0):
        """Replay the logged rewards in the oracle. Returns all actor rows, with whether each prompt was mastered."""
        seen = []
        for step in steps or self.steps:
            rollouts = self.rollouts(step)
            advantage = oracle.step([(prompt, reward) for prompt, _, reward in rollouts])
            reward_of = {(prompt, response): reward for prompt, response, reward in rollouts}
            rows, _ = self.actor_rows(step)
            assert Counter((row.prompt, row.response) for row in rows) == Counter(rollout[:2] for rollout in rollouts)
            for row in rows:
                expected = advantage(row.prompt, reward_of[row.prompt, row.response], kl_coef * row.kl)
                assert row.advantage == pytest.approx(expected, abs=1e-5), (step, row)
                seen.append((row, oracle.mastered(row.prompt)))
            self.assert_bank_matches(oracle, step)
        return seen

    def assert_same_as(self, unbroken, rounding=0):
        """From its first step on, this run saw the same rollouts, trained alike and saved the same bank.

        The last bit of the sampler's log-probabilities depends on which requests it batched. A run that trains on
        them, through rollout correction, needs `rounding`.
        """
        assert self.steps == unbroken.steps[-len(self.steps) :]
        for step in self.steps:
            assert sorted(map(repr, self.rollouts(step))) == sorted(map(repr, unbroken.rollouts(step)))
        (ours, padding), (theirs, their_padding) = self.actor_rows(self.steps[-1]), unbroken.actor_rows(self.steps[-1])
        assert padding == their_padding
        for row, their_row in zip(ours, theirs, strict=True):
            assert (row.prompt_ids, row.response_ids) == (their_row.prompt_ids, their_row.response_ids)
            for name in ("counted", "response_mask", "advantages", "old_log_probs", "rollout_is_weights"):
                value = getattr(row, name) or 0
                assert value == pytest.approx(getattr(their_row, name) or 0, rel=0, abs=rounding), name
        assert self.bank_path(self.steps[-1]).read_bytes() == unbroken.bank_path(self.steps[-1]).read_bytes()
        pd.testing.assert_frame_equal(self.history, unbroken.history)


def pre_initialised(oracle, run, rollouts):
    oracle.step(run.scored()[:rollouts])
    return oracle
