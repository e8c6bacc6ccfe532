"""What the memory keeps, and how it fills a batch."""


import numpy as np

from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.core.rewards import Rewards
from support.memories import N, memory_of


def test_an_earlier_success_is_kept_when_the_last_cannot_be():
    memory = memory_of(2, rescue=True)
    usable = {0: KeptResponse.of([0], [10]), 1: KeptResponse.of([0], [11])}
    memory.observe(Rewards.of([0] * N + [1] * N, [1, 1, 0, 1, 1, 0, 0, 0]), lambda rows: map(usable.get, rows), step=7)
    kept = memory.kept[0]
    assert (list(memory.kept), kept.response_ids.tolist(), kept.step, kept.pass_rate) == ([0], [11], 7, 0.75)


def test_review_of_protected_prompts_takes_those_that_slip_most_once_each():
    memory = memory_of(8, protect_files="old.parquet", protect_review_share=0.25)
    memory.protect(reviewable="abcde", others="z")
    for key, slip in {"a": 0.1, "b": 0.5, "c": 0.3, "d": 0.2, "z": 0.9}.items():
        memory.kept.keep(key, KeptResponse.of([1], [2]))
        memory.kept.entry(key).slip = slip
    first, second = memory.draw_batch(8), memory.draw_batch(8)
    assert (first[6:], second[6:]) == (["b", "c"], ["d", "a"])
    assert len(set(first[:6])) == 6 and set(first[:6] + second[:6]) == set(range(8))


def test_kept_responses_stay_within_their_bound():
    kept = KeptResponses(max_mb=1)
    for key in [0, 1, 2, 0, 3]:
        kept.keep(key, KeptResponse.of([key], np.arange(80_000)))
    assert ([key in kept for key in range(4)], kept.nbytes <= 2**20) == ([True, False, True, True], True)
