"""The methods under comparison. Each is an endless loop that the arena stops when the budget is spent."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from retain_grpo.bench.common.trainer import Arena, Rollouts
from retain_grpo.bench.common.transformer import END, response_mask
from retain_grpo.bench.retention import peers, replay_peers
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.baseline import ema_terms
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import Observation, PromptMemory
from retain_grpo.core.plan import BatchSize, StepPlan, plan_step
from retain_grpo.core.presets import ANCHOR_PRESET, RETAIN_PRESET
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.settings import BankSettings, MemorySettings
from retain_grpo.core.units import EmaUnits, GroupUnits, Units
from retain_grpo.util.types import Floats, Ints


@dataclass(frozen=True)
class WithMemory:
    """A method that is the product's core with some settings, driven as the verl trainers drive it."""

    settings: MemorySettings = field(default_factory=MemorySettings)
    estimator: Literal["ema_grpo", "grpo"] = "ema_grpo"
    bank: BankSettings = field(default_factory=BankSettings)
    pre_init: bool = True

    def __call__(self, arena: Arena) -> None:
        bank = PromptMemoryBank.from_settings(replace(self.bank, rollout_n=arena.n))
        memory = PromptMemory(bank, [], self.settings, seed=int(arena.rng.integers(2**31)))
        units = EmaUnits(bank) if self.estimator == "ema_grpo" else _grpo_units(arena.n)
        while True:
            known = len(memory.scheduler.keys)
            if known < arena.available:
                memory = _resumed_on(memory, arena.available)
                if self.pre_init:
                    _observe(arena, memory, arena.roll_out(np.arange(known, arena.available)))
            batch = arena.roll_out(memory.scheduler.draw(arena.batch_prompts))
            observation = _observe(arena, memory, batch)
            if self.estimator == "ema_grpo":
                advantages = ema_terms(bank.settings, observation.rewards, observation.groups).advantages()
            else:
                advantages = peers.grpo_advantages(batch.rewards, peers.groups_of(batch, arena.n))
            tokens = arena.data.prompts[batch.problem].size + int(response_mask(batch.responses).sum())
            size = BatchSize(arena.batch_prompts, len(batch), tokens)
            plan = plan_step(memory, observation, size, units, partial(_score, arena))
            plan.record_in(memory)
            _train(arena, batch, advantages, plan)


def _grpo_units(n: int) -> Units:
    one_success = np.array([1.0] + [0.0] * (n - 1))
    unit = float(peers.grpo_advantages(one_success, np.zeros(n, dtype=np.int64))[0])
    return GroupUnits(lambda _key: unit)


def _resumed_on(earlier: PromptMemory, problems: int) -> PromptMemory:
    """The same memory over more training problems, as when a run is resumed on more data."""
    memory = PromptMemory(earlier.bank, range(problems), earlier.settings)
    memory.kept = earlier.kept
    memory.anchor_rng = earlier.anchor_rng
    memory.scheduler.load_state_dict(earlier.scheduler.state_dict())
    return memory


def _observe(arena: Arena, memory: PromptMemory, batch: Rollouts) -> Observation:
    lengths = response_mask(batch.responses).sum(axis=1)

    def response(row: int) -> KeptResponse:
        real = slice(lengths[row])
        prompt = arena.data.prompts[batch.problem[row]]
        return KeptResponse.of(prompt, batch.responses[row, real], batch.log_probs[row, real])

    return memory.observe(Rewards.of(batch.problem.tolist(), batch.rewards), lambda rows: list(map(response, rows)))


def _padded(arena: Arena, responses: Sequence[KeptResponse]) -> Ints:
    """Their tokens as the arena holds them, (responses, response length)."""
    tokens = np.full((len(responses), arena.data.response_length), END)
    for row, response in zip(tokens, responses, strict=True):
        row[: len(response.response_ids)] = response.response_ids
    return tokens


def _score(arena: Arena, responses: Sequence[KeptResponse]) -> list[Floats]:
    prompts = np.array([response.prompt_ids for response in responses], dtype=np.int64)
    log_probs = arena.score(prompts, _padded(arena, responses))
    return [row[: len(response.response_ids)] for row, response in zip(log_probs, responses, strict=True)]


def _train(arena: Arena, batch: Rollouts, advantages: Floats, plan: StepPlan) -> None:
    """Update on the real rollouts, and on the plan's replays."""
    real = np.repeat(advantages[:, None], arena.data.response_length, axis=1)
    replayed = np.zeros((len(plan.replays), arena.data.response_length))
    for row, replay in zip(replayed, plan.replays, strict=True):
        row[: len(replay.advantages)] = replay.advantages
    arena.train(
        np.concatenate([batch.problem, np.array([replay.key for replay in plan.replays], dtype=np.int64)]),
        np.vstack([batch.responses, _padded(arena, [replay.response for replay in plan.replays])]),
        np.vstack([real, replayed]),
    )


METHODS: dict[str, Callable[[Arena], None]] = {
    "grpo": peers.grpo,
    "grpo_no_skip": partial(peers.grpo, skip=False),
    "dr_grpo": partial(peers.grpo, divide_by_std=False),
    "dapo": peers.dapo,
    "spo": peers.spo,
    "greso": peers.greso,
    "rlep": replay_peers.rlep,
    "exgrpo": replay_peers.exgrpo,
    "ema_grpo": WithMemory(),
    "ema_no_filter": WithMemory(bank=BankSettings(mastery_filter="disabled")),
    "ema_soft": WithMemory(bank=BankSettings(mastery_soft_alpha=1.0)),
    "ema_degradation": WithMemory(MemorySettings(degradation_gamma=2.0)),
    "review": WithMemory(replace(RETAIN_PRESET, rescue=False, rehearsal_weight=0.0)),
    "review_rescue": WithMemory(replace(RETAIN_PRESET, rehearsal_weight=0.0)),
    # An endless warm-up keeps the group mean as the baseline, and the filter off.
    "retain_no_ema": WithMemory(RETAIN_PRESET, bank=BankSettings(warmup_steps=10**9)),
    "retain": WithMemory(RETAIN_PRESET),
    "grpo_retain": WithMemory(RETAIN_PRESET, estimator="grpo"),
    "anchor": WithMemory(ANCHOR_PRESET, estimator="grpo", pre_init=False),
}


def settings_of(method: str) -> dict[str, Any]:
    """The memory settings that a method changes from their defaults. Results record them, as a preset may change."""
    runner = METHODS.get(method)
    if not isinstance(runner, WithMemory):
        return {}
    defaults = asdict(MemorySettings())
    return {name: value for name, value in asdict(runner.settings).items() if value != defaults[name]}
