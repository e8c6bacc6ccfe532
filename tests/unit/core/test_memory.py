"""What the memory keeps, and how it fills a batch."""

import numpy as np
import pytest

from retain_grpo import RetainError
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.core.rewards import Rewards
from support.memories import N, memory_of, observe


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


@pytest.mark.parametrize("sampler", [{}, {"review_max_interval": 4}, {"degradation_gamma": 2}])
def test_a_protected_prompt_that_is_trained_on_too_is_never_twice_in_a_batch(sampler):
    memory = memory_of(10, protect_files="old.parquet", protect_review_share=0.25, **sampler)
    memory.protect(reviewable=[0, 1, 2, 3, "a"])
    drawn = set()
    for _ in range(100):
        batch = memory.draw_batch(8)
        assert len(set(batch)) == len(batch) == 8
        observe(memory, {key: N * (key in (0, 4)) for key in batch if key != "a"})
        drawn.update(batch)
    assert drawn == {*range(10), "a"}
    memory.check_batch_size(10)
    with pytest.raises(RetainError, match="needs 11 different prompts"):
        memory.check_batch_size(11)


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
    memory.protect(reviewable=[8], others=[9])
    observe(memory, {8: 1, 9: 1, 0: 1, 1: 1})
    memory.kept.set_bound(memory.kept.nbytes / 2 / 2**20)
    assert list(memory.kept) == [8, 9]


@pytest.mark.parametrize(
    ("share", "size", "protected", "reviews"),
    [(0, 8, 9, 0), (0.3, 9, 9, 3), (0.01, 8, 9, 1), (0.99, 8, 9, 7), (0.5, 8, 2, 2), (0.5, 1, 9, 0)],
)
def test_protected_prompts_get_their_share_of_a_batch_but_at_least_one_place_and_never_all(
    share, size, protected, reviews
):
    def with_training_prompts(count):
        memory = memory_of(count, protect_files="old.parquet", protect_review_share=share)
        memory.protect(reviewable="abcdefghi"[:protected])
        return memory

    enough = with_training_prompts(size - reviews)
    enough.check_batch_size(size)
    assert [type(key) for key in enough.draw_batch(size)] == [int] * (size - reviews) + [str] * reviews
    with pytest.raises(RetainError, match=f"needs {size - reviews} different prompts"):
        with_training_prompts(size - reviews - 1).check_batch_size(size)
