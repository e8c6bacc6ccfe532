"""Runs the memory's own code on made-up rollouts, in a run that is scaled down to take a few seconds.

So the forecast follows every rule of review and replay with no second copy of them. A miniature has smaller batches,
shorter texts, and in a long run fewer steps to an epoch. What it returns is scaled back up.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import ENTRY_OVERHEAD_BYTES, KeptResponse
from retain_grpo.core.memory import Observation, PromptMemory
from retain_grpo.core.plan import BatchSize, plan_step
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.thinning import Thinning
from retain_grpo.core.units import GroupUnits
from retain_grpo.doctor.outcomes import Outcomes
from retain_grpo.training.config.options import Options
from retain_grpo.training.step.estimator import likely_sizes, terms_of
from retain_grpo.util.types import Bools, Floats, Ints, PromptKey

_LARGEST_BATCH = 32
_MOST_STEPS = 600
_FEWEST_STEPS = 120  # a shorter run is repeated, to average out its luck
_FEWEST_STEPS_TO_AN_EPOCH = 32  # with fewer, anchors would run out of responses that the real run has
_LONGEST_TEXT = 64
_MOST_REFILLS = 30
_SHAPING = 0.01  # what sets one reward apart, so that a shaped group with one verdict is not idle


@dataclass(frozen=True)
class RunSize:
    """The size of a run, from its command and its data."""

    prompts: int
    protected: int  # those that are not trained on
    transcripts: int  # of those
    batch: int
    n: int
    steps: int
    starts_known: bool  # whether the memory has seen the training prompts before step 1
    successes_to_keep: Sequence[int]  # for each training prompt; over 1 if its answer may be guessed
    filters_groups: bool
    saves: int
    kept_checkpoints: Sequence[int]  # the steps, from 1, whose checkpoints are there at the end


@dataclass(frozen=True)
class Expected:
    """What a run is expected to do. Rows and tokens are means over its steps, and tokens include the prompts'."""

    sampled_prompts: float = 0.0  # more than the batch holds, if verl drops groups
    tokens: float = 0.0  # of the batch
    idle_tokens: float = 0.0  # of those, in rows with no advantage
    skipped_tokens: float = 0.0  # of the batch, in rows that leave the update
    replayed_rows: float = 0.0
    replayed_tokens: float = 0.0
    scored_tokens: float = 0.0  # of kept responses, in the forward pass that comes before their replay
    slips: float = 0.0  # rows that were drawn as anchors
    kept: float = 0.0  # responses, at the end
    kept_bytes: float = 0.0  # their tokens
    checkpointed_bytes: float = 0.0  # the tokens of all the checkpoints that are there at the end


class _Sample(NamedTuple):
    """The groups that were rolled out for one step. Arrays are (groups,)."""

    prompts: Ints
    successes: Ints
    is_mixed: Bools  # whether its rewards differ
    lengths: Floats  # of its responses, on average


def simulate(size: RunSize, options: Options, thinning: Thinning, outcomes: Outcomes) -> Expected:
    """What a run of this `size` and these `options` does, on average, if its rollouts are like the `outcomes`."""
    repeats = math.ceil(_FEWEST_STEPS / size.steps)
    sums: Counter[str] = Counter()
    for seed in range(repeats):
        sums.update(_Miniature(size, options, thinning, outcomes, seed).run())
    return Expected(**{name: total / repeats for name, total in sums.items()})


class _Miniature:
    """One small run. A prompt is a number, and behaves as one prompt of the outcomes did."""

    def __init__(self, size: RunSize, options: Options, thinning: Thinning, outcomes: Outcomes, seed: int) -> None:
        self._size = size
        self._options = options
        self._thinning = thinning
        self._rng = np.random.default_rng(seed)
        self._batch = min(size.batch, _LARGEST_BATCH)
        self._steps = min(size.steps, _MOST_STEPS)
        # Each prompt is to have as many visits as in the real run.
        steps_to_an_epoch = size.prompts / size.batch
        shortened = max(steps_to_an_epoch * self._steps / size.steps, min(steps_to_an_epoch, _FEWEST_STEPS_TO_AN_EPOCH))
        self._prompts = max(round(shortened * self._batch), self._batch)
        # The protected prompts' rows are a share of the batch, so they shrink with it, and not with the epoch.
        self._protected = math.ceil(size.protected * self._batch / size.batch)
        self._tokens_each = max(1.0, (outcomes.prompt_tokens + outcomes.visits.length.mean()) / _LONGEST_TEXT)
        self._prompt_tokens = max(1, round(outcomes.prompt_tokens / self._tokens_each))

        trained = np.resize(self._rng.permutation(outcomes.trained), self._prompts)
        models = np.concatenate([trained, np.resize(self._rng.permutation(outcomes.protected), self._protected)])
        self._visits = {name: column.to_numpy() for name, column in outcomes.visits.items()}
        self._first_visit = np.searchsorted(self._visits["prompt"], models)
        self._end_of_visits = np.searchsorted(self._visits["prompt"], models, side="right")
        bank = PromptMemoryBank.from_settings(replace(options.bank, reward_range=None), options.uses_retain)
        settings = replace(options.memory, kept_responses_max_mb=None)
        self._memory = PromptMemory(bank, range(self._prompts), settings, seed)
        needed = np.resize(self._rng.permutation(size.successes_to_keep), self._prompts).tolist()
        self._memory.guessable = {key: count for key, count in enumerate(needed) if count > 1}

    def run(self) -> dict[str, float]:
        """Take every step. Returns the fields of `Expected`, at the real run's scale."""
        size = self._size
        memory = self._memory
        protected = range(self._prompts, self._prompts + self._protected)
        memory.protect(protected)
        known = range(self._prompts) if size.starts_known else ()
        first = self._roll_out([*known, *protected])
        transcripts = math.ceil(size.transcripts * self._batch / size.batch)
        first.successes[len(first.prompts) - transcripts :] = size.n  # each of them has a response to keep
        self._observe(first, step=0)
        saves = {math.ceil(step * self._steps / size.steps) for step in size.kept_checkpoints}
        checkpointed: dict[tuple[PromptKey, int], float] = {}
        sums: Counter[str] = Counter()
        for step in range(1, self._steps + 1):
            sums.update(self._step(step))
            if step in saves:
                checkpointed |= self._stored_bytes()

        means = {}
        for name, total in sums.items():
            tokens_each = self._tokens_each if name.endswith("tokens") else 1
            means[name] = total / self._steps * size.batch / self._batch * tokens_each
        return means | {
            "kept": sum(map(self._prompts_each, memory.kept)),
            "kept_bytes": sum(self._stored_bytes().values()),
            "checkpointed_bytes": sum(checkpointed.values()),
        }

    def _step(self, step: int) -> dict[str, float]:
        """One step's rows and tokens, by the names in `Expected`."""
        size = self._size
        memory = self._memory
        rollouts = self._batch * size.n
        sample = self._roll_out(memory.draw_batch(self._batch))
        for _ in range(_MOST_REFILLS if size.filters_groups else 0):
            missing = self._batch - int(sample.is_mixed.sum())
            if not missing:
                break
            more = self._roll_out(memory.draw_batch(missing))
            sample = _Sample._make(map(np.concatenate, zip(sample, more, strict=True)))
        observation = self._observe(sample, step)

        in_batch = np.flatnonzero(sample.is_mixed.repeat(size.n) | (not size.filters_groups))
        rows = self._prompt_tokens + sample.lengths.repeat(size.n)[in_batch]
        sizes = likely_sizes(observation, terms_of(self._options, memory.bank, observation))[in_batch]
        scored: list[int] = []

        def score(responses: Sequence[KeptResponse]) -> list[Floats]:
            """Every response has slipped since the step before."""
            scored.extend(response.tokens for response in responses)
            return [np.full(len(response.response_ids), -float(step)) for response in responses]

        batch = BatchSize(rollouts, int(rows.sum()))
        plan = plan_step(memory, observation, batch, GroupUnits(lambda _key: 1.0), score)
        plan.record_in(memory)
        return {
            "sampled_prompts": len(sample.prompts),
            "tokens": rows.sum(),
            "idle_tokens": rows[sizes == 0].sum(),
            "skipped_tokens": rows @ (1 - self._thinning.chances(sizes)),
            "replayed_rows": len(plan.replays),
            "replayed_tokens": sum(replay.response.tokens for replay in plan.replays),
            "scored_tokens": sum(scored),
            "slips": len(plan.slips),
        }

    def _roll_out(self, keys: Sequence[PromptKey]) -> _Sample:
        """Give each prompt the outcome of one of its model's visits."""
        n = self._size.n
        prompts = np.array(keys, dtype=np.int64)
        visit = self._rng.integers(self._first_visit[prompts], self._end_of_visits[prompts])
        count = self._visits["count"][visit]
        successes = self._visits["successes"][visit]
        had_one_verdict = (successes == 0) | (successes == count)
        was_shaped = had_one_verdict & ~self._visits["equal_rewards"][visit]
        successes = np.where(count == n, successes, self._rng.binomial(n, successes / count))
        is_mixed = was_shaped | ((successes > 0) & (successes < n))
        return _Sample(prompts, successes, is_mixed, self._visits["length"][visit] / self._tokens_each)

    def _observe(self, sample: _Sample, step: int) -> Observation:
        n = self._size.n
        success = np.arange(n) < sample.successes[:, None]
        values = success.astype(np.float64)
        values[:, 0] = abs(values[:, 0] - _SHAPING * sample.is_mixed)

        def fetch(rows: list[int]) -> list[KeptResponse]:
            lengths = sample.lengths[np.array(rows) // n] + self._rng.random(len(rows))  # to be rounded with no bias
            return [KeptResponse.of(np.zeros(self._prompt_tokens), np.zeros(max(1, int(each)))) for each in lengths]

        rewards = Rewards.of(sample.prompts.repeat(n).tolist(), values.ravel(), success=success.ravel())
        return self._memory.observe(rewards, fetch, step)

    def _stored_bytes(self) -> dict[tuple[PromptKey, int], float]:
        """The real run's bytes of tokens that each kept response stands for, by its prompt and its step."""
        kept = self._memory.kept
        stored = {}
        for key in kept:
            entry = kept.entry(key)
            token_bytes = (entry.shape.nbytes - ENTRY_OVERHEAD_BYTES) * self._tokens_each
            stored[key, entry.step] = token_bytes * self._prompts_each(key)
        return stored

    def _prompts_each(self, key: PromptKey) -> float:
        """How many of the real run's prompts this one stands for."""
        size = self._size
        return size.protected / self._protected if key in self._memory.protected else size.prompts / self._prompts
