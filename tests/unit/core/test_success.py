import math

import numpy as np
import pytest

from retain_grpo import RetainError
from retain_grpo.core.success import SuccessRule, verdict_under
from retain_grpo.util.validation import validated


@pytest.mark.parametrize(
    ("rule", "reward", "returned", "right"),
    [
        ({}, 1.0, {}, True),
        ({}, 0.9, {}, False),
        ({}, 0.3, {"score": 0.3, "acc": True}, True),
        ({}, 0.3, {"score": 0.3, "acc": np.float32(1)}, True),
        ({}, 1.0, {"score": 1.0, "acc": 0}, False),
        ({}, 1.0, {"score": 1.0, "acc": 0.5}, False),
        ({}, 1.0, {"score": 1.0, "acc": None}, True),
        ({}, math.nan, {"score": math.nan, "acc": True}, False),
        ({"success_key": None}, 0.3, {"score": 0.3, "acc": True}, False),
        ({"success_key": "passed"}, 0.3, {"score": 0.3, "acc": False, "passed": True}, True),
        ({"success_threshold": 0.7}, float(np.float32(0.7)), {}, True),
        ({"success_threshold": 0.7}, 0.69, {}, False),
        ({"success_threshold": 0.7}, 0.8, {"score": 0.8, "acc": False}, False),
    ],
)
def test_a_verdict_comes_first_and_then_the_threshold(rule, reward, returned, right):
    assert SuccessRule(**rule).is_success(reward, returned, full_reward=1) == right


def test_the_acc_that_verl_makes_of_a_bare_score_is_no_verdict():
    assert SuccessRule(success_threshold=0.7).is_success(0.8, {"acc": 0.8}, full_reward=1)
    assert not SuccessRule().is_success(3, {"acc": 3}, full_reward=10)


def test_a_managers_length_penalty_does_not_undo_a_full_score():
    penalised = {"acc": 1.0, "overlong": True, "overlong_reward": -0.4}
    assert SuccessRule().is_success(0.6, penalised, full_reward=1)
    assert not SuccessRule(success_key=None).is_success(0.6, penalised, full_reward=1)


@pytest.mark.parametrize(
    "settings",
    [{"success_key": 1}, {"success_key": ""}, {"success_threshold": "high"}, {"success_threshold": float("nan")}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(RetainError, match=f"^--{next(iter(settings))} cannot be"):
        validated(SuccessRule, settings, as_typed="--{}".format)


@pytest.mark.parametrize(
    ("value", "said"), [(True, True), (np.False_, False), (1.0, True), (0.5, False), (None, None), ("no", None)]
)
def test_a_verdict_is_a_boolean_or_a_number(value, said):
    assert verdict_under("sound", {"sound": value}) is said
    assert verdict_under("other", {"sound": value}) is None


@pytest.mark.parametrize("silent", [None, math.nan, "1", [1, 1]])
def test_what_is_not_a_number_leaves_it_to_the_reward(silent):
    for returned in ({"acc": silent}, {"acc": silent, "score": 0.5}):
        assert [SuccessRule().is_success(reward, returned, full_reward=1) for reward in (0, 1)] == [False, True]


def test_a_bare_score_is_no_verdict_beside_a_managers_length_penalty_either():
    penalised = {"acc": 0.8, "overlong": True, "overlong_reward": -0.4}
    assert SuccessRule(success_threshold=0.7).is_success(0.4, penalised, full_reward=1)


@pytest.mark.parametrize(("threshold", "too_low"), [(0, -1e-5), (1000.1, 1000.09), (-1000.2, -1000.21)])
def test_the_allowance_for_float32_grows_with_the_threshold(threshold, too_low):
    rule = SuccessRule(success_threshold=threshold)
    assert rule.is_success(float(np.float32(threshold)) - 1e-7, {}, full_reward=2000)
    assert not rule.is_success(too_low, {}, full_reward=2000)


def test_one_letter_is_a_key():
    assert validated(SuccessRule, {"success_key": "y"}, str).verdict({"y": True})
