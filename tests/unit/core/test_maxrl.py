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
def test_advantages_sum_to_0_and_lie_between_minus_1_and_the_groups_size(rewards):
    advantages = maxrl(np.array(rewards), np.zeros(len(rewards), dtype=int))
    assert advantages.sum() == pytest.approx(0, abs=1e-6)
    assert -1 <= advantages.min() <= advantages.max() <= len(rewards) - 1
