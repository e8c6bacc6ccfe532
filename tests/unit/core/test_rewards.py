"""The range of rewards, and what lies outside it."""

import math

import numpy as np
import pytest

from retain_grpo import RetainError
from retain_grpo.core.rewards import Rewards, RewardScale


def rewards_of(values, **arguments):
    return Rewards.of([f"p{row}" for row in range(len(values))], values, **arguments)


@pytest.mark.parametrize("source", ["math", "math_dapo", "math_dapo_reasoning", "aime", "aime2024"])
def test_verls_signed_scorer_has_the_range_minus_one_to_one(source):
    assert RewardScale().range_of(source) == (-1, 1)
    assert RewardScale(builtin_scorer=False).range_of(source) == (0, 1)
    assert RewardScale(declared=(0, 10)).range_of(source) == (0, 10)


@pytest.mark.parametrize("source", ["openai/gsm8k", "DigitalLearningGmbH/MATH-lighteval", "my_aime"])
def test_other_sources_have_the_range_zero_to_one(source):
    assert RewardScale().range_of(source) == (0, 1)


def test_each_rollout_is_scaled_by_its_own_range():
    rewards = rewards_of([0, 0, 14, math.nan], ranges=[(0, 1), (-1, 1), (2, 10), (0, 1)])
    assert rewards.scaled.tolist() == [0, 0.5, 1.5, 0]


@pytest.mark.parametrize(("low", "high"), [(0, 0.7), (-0.7, 0.7), (0.1, 1000.1)])
def test_the_ends_of_a_range_still_count_as_its_ends_after_rounding_to_float32(low, high):
    near = (high - low) / 10_000
    rewards = rewards_of(np.float32([low - near, low, high - near, high, high + near]), ranges=(low, high))
    assert rewards.success.tolist() == [False, False, False, True, True]
    assert rewards.outside_range.tolist() == [True, False, False, False, True]


def test_an_invalid_reward_is_neither_a_success_nor_outside_the_range():
    for verdicts in (None, [True] * 3):
        rewards = rewards_of([math.inf, math.nan, None], success=verdicts)
        assert rewards.success.tolist() == rewards.outside_range.tolist() == [False] * 3


@pytest.mark.parametrize(
    ("penalty", "lowest", "too_low"), [({}, -1, -1.01), ({"largest_penalty": 0.5}, -1.5, -1.51)], ids=["none", "half"]
)
def test_the_default_range_allows_for_rounding_and_a_known_penalty_alone(penalty, lowest, too_low):
    rewards_of([lowest - 1e-7, 1 + 1e-7, math.nan], ranges=(-1, 1)).check_default_range(**penalty)
    for outside in (too_low, 1.01):
        with pytest.raises(RetainError, match=rf"'p1' got the reward {outside}, outside the default range \[-1, 1\]"):
            rewards_of([0, outside, 0], ranges=(-1, 1)).check_default_range(**penalty)
