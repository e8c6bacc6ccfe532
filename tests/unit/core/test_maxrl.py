"""MaxRL's advantage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retain_grpo.core.maxrl import maxrl


@pytest.mark.parametrize("wrong", [0.0, -1.0])
def test_a_reward_less_the_pass_rate_is_divided_by_the_pass_rate(wrong):
    rewards = np.where([1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 1, 1], 1.0, wrong)
    advantages = maxrl(rewards, np.repeat([2, 0, 1, 3], [4, 4, 2, 2]))
    assert advantages == pytest.approx([3, -1, -1, -1, 1, 1, -1, -1, 0, 0, 0, 0], abs=1e-4)


def test_a_shaped_reward_is_divided_by_its_mean_and_equal_ones_give_exactly_0():
    advantages = maxrl(np.array([0.9, 0.6, 0.1, 0.1, 0.1]), np.array([0, 0, 1, 1, 1]))
    assert advantages[:2] == pytest.approx([0.2, -0.2], abs=1e-5) and not advantages[2:].any()


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=16))
def test_advantages_sum_to_0_within_the_groups_size_and_only_a_penalty_takes_one_below_minus_1(rewards):
    advantages = maxrl(np.array(rewards), np.zeros(len(rewards), dtype=int))
    assert advantages.sum() == pytest.approx(0, abs=1e-6)
    assert np.abs(advantages).max() <= len(rewards) - 1
    assert advantages.min() >= -1 or min(rewards) < 0


def test_a_length_penalty_does_not_make_a_wrong_answer_look_like_a_rare_success():
    all_wrong = [-1.99, *[-2] * 7]
    one_right = [1, -2, *[-1] * 6]
    advantages = maxrl(np.array(all_wrong + one_right), np.repeat([0, 1], 8))
    # Both groups are 3 wide, from -2 to 1. Only the second has a pass rate, of 1/8.
    assert advantages[[0, 8]] == pytest.approx([0.01 * 7 / 8 / 3, (1 + 7 / 8) / 3 * 8], rel=1e-4)


def test_a_format_reward_beside_the_penalty_does_not_either():
    def first_advantage(first):
        return maxrl(np.array([first, *[-1] * 7]), np.zeros(8, dtype=int))[0]

    # The group is 2 wide. The 0.1 counts eight times, and the penalties a tenth of the way from once to eight times.
    assert first_advantage(0.1) == pytest.approx(7 / 8 * (0.1 * 8 + 1.7) / 2, rel=1e-4)
    assert first_advantage(1e-9) == pytest.approx(first_advantage(0))
    assert first_advantage(1) == pytest.approx(7, rel=1e-4)


def test_a_small_reward_for_a_wrong_answer_counts_as_that_part_of_a_success():
    assert maxrl(np.array([0.01, *[0] * 7]), np.zeros(8, dtype=int))[0] == pytest.approx(0.07, rel=1e-4)


@pytest.mark.parametrize("invalid", [np.nan, np.inf, -np.inf])
def test_an_invalid_reward_is_left_out_of_its_group(invalid):
    advantages = maxrl(np.array([invalid, 1, invalid, 0, 0, 0]), np.array([0, 1, 1, 1, 1, 1]))
    assert advantages == pytest.approx([0, 3, 0, -1, -1, -1], rel=1e-4)
    assert maxrl(np.array([invalid]), np.array([0])).tolist() == [0]
