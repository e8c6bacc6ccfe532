"""The cost of planning a step among many prompts, and of pre-init's barrier, in a simulation."""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from retain_grpo.bench.speed.timing import Measurement, median_ms
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.plan import BatchSize, plan_step
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.settings import MemorySettings
from retain_grpo.core.units import GroupUnits
from retain_grpo.training.launch.in_flight import CHUNKS_IN_FLIGHT, in_flight
from retain_grpo.util.types import Ints

_BATCH = 1024
_GROUP = 8
_RESPONSE_TOKENS = 256
_EVERYTHING = MemorySettings(
    review_max_interval=32,
    rescue=True,
    rehearsal_weight=3.0,
    anchor_weight=1.0,
    anchor_floor=0.1,
    anchor_fall_gamma=16.0,
    anchor_row_share=0.125,
    kept_responses_max_mb=10_000,
)


def plan() -> Iterator[Measurement]:
    small, large = median_ms(25, _planner(10_000), _planner(1_000_000))
    yield Measurement("Planning a step among 1,000,000 prompts", large, "10,000 prompts", small, 1.2)


def _planner(prompts: int) -> Callable[[], object]:
    """Every prompt has a kept response, half of them rest, and a quarter of the step's groups need rescue."""
    keys = [f"source|{index}|{index:016x}" for index in range(prompts)]
    memory = PromptMemory(PromptMemoryBank(_GROUP), keys, _EVERYTHING)
    log_probs = np.full(_RESPONSE_TOKENS, -1.0)
    response = KeptResponse.of(range(64), range(_RESPONSE_TOKENS), log_probs)
    for key in keys:
        memory.kept.keep(key, response)
    memory.observe(Rewards.of(keys[::2], np.ones(prompts // 2)), lambda rows: [response] * len(rows))

    batch = np.repeat(memory.draw_batch(_BATCH), _GROUP).tolist()
    right = (np.arange(len(batch)) % 2 == 0) & (np.arange(len(batch)) >= len(batch) // 4)
    observation = memory.observe(Rewards.of(batch, right), lambda rows: [response] * len(rows))
    size = BatchSize(_BATCH, len(batch), len(batch) * response.tokens)
    units = GroupUnits(lambda _key: 1.0)
    return lambda: plan_step(
        memory, observation, size, units, lambda responses: [log_probs] * len(responses)
    ).record_in(memory)


class _SimulatedEngine:
    """Decodes one token a tick in each of a fixed number of slots, and admits requests in order."""

    def __init__(self, slots: int) -> None:
        self.now = 0
        self._free_at = [0] * slots

    def submit(self, lengths: Ints) -> Callable[[], None]:
        done = 0
        for length in lengths.tolist():
            end = max(self.now, self._free_at[0]) + length
            heapq.heapreplace(self._free_at, end)
            done = max(done, end)

        def wait() -> None:
            self.now = max(self.now, done)

        return wait


def pre_init() -> Iterator[Measurement]:
    """Log-normal lengths with a mean near 800 tokens, cut at 3,072. The engine has a slot for each row of a chunk."""
    lengths = np.random.default_rng(0).lognormal(6.4, 0.8, (64, 1024)).clip(1, 3072).astype(np.int64)

    def ticks(at_once: int) -> float:
        engine = _SimulatedEngine(slots=lengths.shape[1])
        list(in_flight(engine.submit, lengths, at_once))
        return engine.now

    what = "Pre-init, in a simulated engine"
    yield Measurement(what, ticks(CHUNKS_IN_FLIGHT), "one chunk at a time", ticks(1), 1 / 2, unit="ticks")
