"""What the memory keeps."""

from hypothesis import given
from hypothesis import strategies as st

from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.rewards import Rewards
from support.memories import N, memory_of, observe


def test_an_earlier_success_is_kept_when_the_last_cannot_be():
    memory = memory_of(2, rescue=True)
    usable = {0: KeptResponse.of([0], [10]), 1: KeptResponse.of([0], [11])}
    memory.observe(Rewards.of([0] * N + [1] * N, [1, 1, 0, 1, 1, 0, 0, 0]), lambda rows: map(usable.get, rows), step=7)
    kept = memory.kept[0]
    assert (list(memory.kept), kept.response_ids.tolist(), kept.step, kept.pass_rate) == ([0], [11], 7, 0.75)


def test_at_the_bound_no_further_prompt_is_kept_and_none_is_given_up():
    room_for_two = 2 * (4 * (1 + 3) + 400) / 2**20
    memory = memory_of(4, rescue=True, kept_responses_max_mb=room_for_two)
    observe(memory, {0: 1, 1: 1, 2: 1}, response=[5, 5, 5])
    observe(memory, {0: 1, 3: 1}, response=[6, 6, 6])
    observe(memory, {1: 1}, response=[7, 7, 7, 7])
    assert {key: memory.kept[key].response_ids.tolist() for key in memory.kept} == {0: [6, 6, 6], 1: [5, 5, 5]}
    assert memory.turned_away == 3


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 200), st.booleans()), max_size=40))
def test_the_bound_leaves_room_for_the_log_probabilities_to_come(successes):
    memory = memory_of(10, anchor_weight=1, kept_responses_max_mb=4000 / 2**20)
    for key, length, is_scored_now in successes:
        before = set(memory.kept)
        observe(memory, {key: 1}, response=[0] * length)
        lengths = {
            key: entry.shape.response_tokens for key, entry in zip(memory.kept, memory.kept.entries(), strict=True)
        }
        once_scored = sum(4 + 8 * each + 400 for each in lengths.values())
        assert before <= set(memory.kept) and once_scored <= 4000
        assert key in memory.kept or once_scored + 4 + 8 * length + 400 > 4000
        if is_scored_now:
            memory.kept.set_log_probs({key: [0.0] * lengths[key] for key in memory.kept.unscored()})
            assert memory.kept.nbytes == once_scored


def test_a_kept_response_records_its_prompt_and_its_reward():
    memory = memory_of(1, rescue=True)
    rewards = Rewards.of(["p"] * 3, [0.7, 0.6, 0.9], success=[True, True, False])
    memory.observe(rewards, lambda rows: [KeptResponse.of([1], [row]) for row in rows])
    assert (memory.kept["p"].key, memory.kept["p"].response_ids.tolist(), memory.kept["p"].reward) == ("p", [1], 0.6)


def test_a_protected_prompt_is_kept_beyond_the_bound():
    memory = memory_of(2, protect_files="old.parquet", kept_responses_max_mb=500 / 2**20)
    memory.protect([8, 9])
    observe(memory, {0: 1, 8: 1, 1: 1, 9: 1})
    assert list(memory.kept) == [0, 8, 9]
