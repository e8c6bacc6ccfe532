"""What the memory keeps."""

import numpy as np

from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.core.rewards import Rewards
from support.memories import N, memory_of, observe


def test_an_earlier_success_is_kept_when_the_last_cannot_be():
    memory = memory_of(2, rescue=True)
    usable = {0: KeptResponse.of([0], [10]), 1: KeptResponse.of([0], [11])}
    memory.observe(Rewards.of([0] * N + [1] * N, [1, 1, 0, 1, 1, 0, 0, 0]), lambda rows: map(usable.get, rows), step=7)
    kept = memory.kept[0]
    assert (list(memory.kept), kept.response_ids.tolist(), kept.step, kept.pass_rate) == ([0], [11], 7, 0.75)


def test_kept_responses_stay_within_their_bound():
    kept = KeptResponses(max_mb=1)
    for key in [0, 1, 2, 0, 3]:
        kept.keep(key, KeptResponse.of([key], np.arange(80_000)))
    assert ([key in kept for key in range(4)], kept.nbytes <= 2**20) == ([True, False, True, True], True)


def test_a_kept_response_records_its_prompt_and_its_reward():
    memory = memory_of(1, rescue=True)
    rewards = Rewards.of(["p"] * 3, [0.7, 0.6, 0.9], success=[True, True, False])
    memory.observe(rewards, lambda rows: [KeptResponse.of([1], [row]) for row in rows])
    assert (memory.kept["p"].key, memory.kept["p"].response_ids.tolist(), memory.kept["p"].reward) == ("p", [1], 0.6)


def test_the_responses_of_protected_prompts_outlast_the_runs_own():
    memory = memory_of(2, protect_files="old.parquet")
    memory.protect([8, 9])
    observe(memory, {8: 1, 9: 1, 0: 1, 1: 1})
    memory.kept.set_bound(memory.kept.nbytes / 2 / 2**20)
    assert list(memory.kept) == [8, 9]
