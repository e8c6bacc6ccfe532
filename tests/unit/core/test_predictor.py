"""The advantages of `retain_grpo`, and what mastery, review and luck mean under it."""

import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retain_grpo import PromptMemoryBank, RetainError, ema_advantages, retain_advantages
from retain_grpo.core.bank import Entries
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.luck import Answer
from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.settings import BankSettings, MemorySettings
from support.oracle import RetainOracle


def bank_before(successes, rollouts, overall_mean):
    bank = PromptMemoryBank()
    bank.overall_mean = overall_mean
    if rollouts:
        mean = np.array([successes / rollouts])
        bank.put(["a"], Entries(mean, mean, np.array([3]), np.array([successes]), np.array([rollouts])))
    return bank


@pytest.mark.parametrize(
    ("before", "rewards", "advantages", "after"),
    [
        ((0, 0), [1, 0], [3.4667, -1], (1, 2)),
        ((0, 0), [0, 0], [-0.5333, -0.5333], (0, 2)),
        ((1, 20), [1, 0], [3.7753, -0.4220], (1.9385, 20.7695)),
        ((19, 20), [1, 1], [0.2377, 0.2377], (19.8311, 20.7695)),
        ((19, 20), [1, 0], [0.4296, -3.6527], (18.8311, 20.7695)),
    ],
)
def test_worked_values_with_an_overall_mean_of_four_tenths(before, rewards, advantages, after):
    bank = bank_before(*before, overall_mean=(0.4 - 0.2 * np.mean(rewards)) / 0.8)
    assert retain_advantages(bank, ["a", "a"], rewards) == pytest.approx(advantages, abs=1e-4)
    entries = bank.entries(["a"])
    assert (*entries.successes, *entries.rollouts, bank.overall_mean) == pytest.approx((*after, 0.4), abs=1e-4)


REWARDS = st.sampled_from([-1, -1, 1, 1, 0.25, -1.75, 1.5, None, math.nan, math.inf])
ROLLOUTS = st.tuples(st.sampled_from(["a", "b", 1, "1"]), REWARDS, st.sampled_from([0, 0, 0.125]))


@given(st.lists(st.lists(ROLLOUTS, max_size=10), max_size=8))
def test_advantages_and_counts_are_those_of_exact_fractions(steps):
    bank = PromptMemoryBank(reward_range=(-1, 1))
    oracle = RetainOracle(reward_range=(-1, 1))
    for rollouts in steps:
        keys, rewards, penalties = ([each[part] for each in rollouts] for part in range(3))
        advantage = oracle.step(zip(keys, rewards, strict=True))
        found = retain_advantages(bank, keys, rewards, kl_penalties=penalties)
        assert found == pytest.approx([advantage(*each) for each in rollouts], abs=1e-12)
    assert set(bank) == set(oracle.counts)
    for key, (successes, count) in oracle.counts.items():
        assert bank.mean(key) == pytest.approx(float(successes / count), abs=1e-12)
        assert bank.entries([key]).rollouts == pytest.approx([float(count)], abs=1e-12)


@pytest.mark.parametrize("n", [1, 2, 3])
@pytest.mark.parametrize("history", [(0, 0), (1, 20), (19, 20)])
def test_a_rollouts_baseline_and_weight_do_not_depend_on_its_own_reward(n, history):
    """So the baseline adds no bias. `b` is held still, as it all but is in a real batch."""

    def first_advantage(rewards):
        bank = bank_before(*history, overall_mean=(0.4 - 0.2 * np.mean(rewards)) / 0.8)
        return retain_advantages(bank, ["a"] * n, rewards)[0]

    for others in product([0, 1], repeat=n - 1):
        wrong, half, right = (first_advantage([own, *others]) for own in (0, 0.5, 1))
        assert wrong < 0 < right and half == pytest.approx((wrong + right) / 2)


def test_a_bank_of_large_groups_does_not_make_a_hard_prompt_look_settled():
    """64 of 200 are 10 in a window of 32, so the divisor is the prediction, and a failure gets -1."""
    assert retain_advantages(bank_before(64, 200, overall_mean=0.4), ["a"] * 2, [1, 0])[1] == pytest.approx(-1)


@pytest.mark.parametrize(("keys", "rewards"), [(["a"], [1, 0]), (["a"], [2]), ([1.0], [1]), (["a"], ["x"])])
def test_bad_input_leaves_the_bank_as_it_was(keys, rewards):
    bank = PromptMemoryBank()
    with pytest.raises(RetainError):
        retain_advantages(bank, keys, rewards)
    assert (len(bank), bank.overall_mean, bank.pools_visits) == (0, None, False)


def test_a_saved_bank_goes_on_exactly(tmp_path):
    rng = np.random.default_rng(0)
    keys = np.arange(20).repeat(2)
    bank = PromptMemoryBank(2)
    for _ in range(3):
        retain_advantages(bank, keys, rng.random(40) < 0.8)
    bank.save(tmp_path / "bank.json")
    loaded = PromptMemoryBank.load(tmp_path / "bank.json")
    assert not any(map(loaded.is_mastered, loaded))
    rewards = rng.random(40)
    assert retain_advantages(loaded, keys, rewards).tolist() == retain_advantages(bank, keys, rewards).tolist()


def test_means_and_visits_alone_give_the_counts_of_a_steady_prompt():
    bank = PromptMemoryBank(8)
    for _ in range(5):
        ema_advantages(bank, ["a"] * 8, [1, 1, 1, 0, 0, 0, 0, 0])
    derived = Entries.of_means(np.array([3 / 8]), np.array([3 / 8]), np.array([5]), 8)
    rollouts = sum(8 * (31 / 32) ** (8 * age) for age in range(5))
    for entries in (derived, bank.entries(["a"])):
        assert (*entries.successes, *entries.rollouts) == pytest.approx((3 / 8 * rollouts, rollouts))


def pooled_memory(n, prompts=1, **settings):
    bank = PromptMemoryBank.from_settings(BankSettings(max(n, 2)), pools_visits=True)
    return PromptMemory(bank, range(prompts), MemorySettings(**settings))


def feed(memory, n, rewards):
    """Prompt 0's rewards, `n` at a time. Returns its review interval after the last."""
    for group in np.reshape(rewards, (-1, n)):
        scored = Rewards.of([0] * n, group, success=group > 0)
        observation = memory.observe(scored, lambda rows: [KeptResponse.of([1], [2])] * len(rows))
    return observation.review_intervals[0]


@pytest.mark.parametrize("n", [1, 2, 4, 8])
@pytest.mark.parametrize(
    ("rewards", "mastered"),
    [([1] * 8, True), ([0] + [1] * 7, False), ([1, 1, 1, 0] * 16, False), ([1] * 39 + [0], True)],
)
def test_mastery_means_the_same_in_groups_of_any_size(n, rewards, mastered):
    memory = pooled_memory(n)
    feed(memory, n, rewards)
    assert memory.bank.is_mastered(0) == mastered


@pytest.mark.parametrize("n", [1, 2])
def test_fewer_than_eight_successes_neither_master_a_prompt_nor_set_its_first_mean(n):
    memory = pooled_memory(n, review_max_interval=8)
    assert feed(memory, n, [1] * (8 - n)) == 0 and not memory.bank.is_mastered(0)
    feed(memory, n, [0] * n)
    first_mean = memory.bank.mean(0)
    feed(memory, n, [0] * 8)
    assert memory.bank.initial_mean(0) == first_mean > memory.bank.mean(0)


@pytest.mark.parametrize("n", [1, 2, 4, 8])
def test_a_rest_doubles_with_every_eight_successes_in_a_row(n):
    memory = pooled_memory(n, review_max_interval=8)
    assert [feed(memory, n, [1] * 8) for _ in range(5)] == [2, 4, 8, 8, 8]
    assert feed(memory, n, [1] * 7 + [0]) == 0 and memory.bank.is_mastered(0)
    assert feed(memory, n, [1] * 8) == 2


def test_a_streak_survives_a_checkpoint():
    memory = pooled_memory(2, review_max_interval=8)
    assert feed(memory, 2, [1] * 14) == 2
    resumed = PromptMemory(memory.bank, [0], memory.settings)
    resumed.scheduler.load_state_dict(memory.scheduler.state_dict())
    assert feed(resumed, 2, [1, 1]) == 4


@pytest.mark.parametrize("n", [1, 2, 8])
@pytest.mark.parametrize(("rewards", "kept"), [([1, 1, 0, 0, 0, 0, 1, 1], False), ([1, 1, 0, 1, 0, 1, 1, 1], True)])
@pytest.mark.parametrize(("right", "wrong"), [(1, 0), (0.5, 0), (1, 0.5), (0.6, 0.2)])
def test_luck_is_judged_on_eight_rollouts(n, rewards, kept, right, wrong):
    memory = pooled_memory(n, prompts=400, rescue=True, keep_max_luck=0.1)
    memory.find_guessable({key: Answer("quiz", key % 4, key) for key in range(400)})
    assert memory.guessable[0] == 5  # of 8, for a choice of four
    for group in np.reshape(rewards, (-1, n)):
        success = np.append(group, 0) > 0  # beside a failure of another prompt
        scored = Rewards.of([0] * n + [1], np.where(success, right, wrong), success=success)
        memory.observe(scored, lambda rows: [KeptResponse.of([1], [2])] * len(rows))
    assert (0 in memory.kept) == kept


def test_a_lucky_answer_is_not_kept_for_having_been_penalised():
    memory = pooled_memory(2, prompts=400, rescue=True, keep_max_luck=0.1)
    memory.find_guessable({key: Answer("quiz", key % 4, key) for key in range(400)})
    feed(memory, 2, [1] + [0] * 7)
    scored = Rewards.of([0, 0, 1, 1], [0.1, 0, 1, 1], success=[True, False, True, True])
    memory.observe(scored, lambda rows: [KeptResponse.of([1], [2])] * len(rows))
    assert 0 not in memory.kept
