"""Review and the degradation sampler."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retain_grpo import RetainError
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.schedule import PromptScheduler
from support.memories import N, memory_of, observe


def test_a_solved_prompt_rests_2_4_8_8_sweeps_and_a_slip_ends_the_rest():
    memory, sweeps = memory_of(3, review_max_interval=8), []
    observe(memory, {0: N, 1: 0, 2: 0})
    while memory.scheduler.sweep < 30:
        (key,) = memory.scheduler.draw(1).tolist()
        sweeps += [memory.scheduler.sweep] * (key == 0)
        observe(memory, {key: 0 if key else N - (memory.scheduler.sweep == 22)})
    assert sweeps == [2, 6, 14, 22, 23, 25, 29]


def test_a_perfect_group_below_the_threshold_does_not_rest():
    memory = memory_of(1, review_max_interval=8)
    observe(memory, {0: 0})
    observe(memory, {0: N})  # mu is now exactly tau
    assert not len(memory.scheduler.resting())


def test_weights_follow_the_formula_and_draws_follow_the_weights():
    memory = memory_of(4, degradation_gamma=2)
    observe(memory, {0: N, 1: 0, 2: N})
    observe(memory, {2: 0})  # mu falls from 1 to 1/4
    assert memory.scheduler.weights.tolist() == [1, 3, 1 + 2 * (0.75 + 0.75), 1]
    drawn = Counter(int(memory.scheduler.draw(1)[0]) for _ in range(4500))
    assert [drawn[key] / 500 for key in range(4)] == pytest.approx([1, 3, 4, 1], abs=0.25)
    warming = memory_of(1, warmup=2, degradation_gamma=2)
    observe(warming, {0: 0})
    assert warming.scheduler.weights.tolist() == [1]


@given(
    prompts=st.integers(1, 12),
    size=st.integers(1, 12),
    gamma=st.sampled_from([0, 2]),
    solved=st.sampled_from([0.5, 0.9, 1]),
    seed=st.integers(),
)
def test_batches_are_full_distinct_never_resting_and_resume_exactly(prompts, size, gamma, solved, seed):
    size, rng = min(size, prompts), random.Random(seed)
    memory = memory_of(prompts, degradation_gamma=gamma, review_max_interval=2**20)
    for _ in range(25):
        twin = PromptScheduler(memory.bank, range(prompts), memory.settings, seed=99)
        twin.load_state_dict(json.loads(json.dumps(memory.scheduler.state_dict())))
        batch = memory.scheduler.draw(size).tolist()
        assert len(set(batch)) == size
        assert not set(batch) & set(memory.scheduler.resting())
        assert twin.draw(size).tolist() == batch
        observe(memory, {key: N if rng.random() < solved else 1 for key in batch})


def test_without_rest_each_sweep_draws_each_prompt_once():
    scheduler = memory_of(7, review_max_interval=8).scheduler
    assert Counter(key for _ in range(14) for key in scheduler.draw(3).tolist()) == dict.fromkeys(range(7), 6)


def test_the_schedule_follows_prompts_into_changed_data():
    memory = memory_of(3, review_max_interval=8)
    observe(memory, {0: N, 1: 0, 2: N})
    changed = PromptScheduler(memory.bank, [9, 1, 0], memory.settings)
    changed.load_state_dict(memory.scheduler.state_dict())
    assert changed.resting().tolist() == [2]


def test_a_shaped_reward_that_never_reaches_the_top_still_rests_by_success():
    memory = memory_of(2, review_max_interval=8)
    keys = [0] * N + [1] * N
    memory.observe(Rewards.of(keys, [0.6] * N + [0.1] * N, success=[True] * N + [False] * N), None)
    assert memory.scheduler.resting().tolist() == [0]
    memory.observe(Rewards.of([1] * N, [0.6] * N, success=[True] * N), None)  # its mean is now 0.41 of that 0.6
    assert memory.scheduler.resting().tolist() == [0]


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(RetainError, match="needs 3 different prompts"):
        memory_of(2, degradation_gamma=1).scheduler.draw(3)


def resumed(memory, keys=None, **settings):
    """The memory's schedule, as a new launch with these keys and changed settings would restore it."""
    changed = replace(memory.settings, **settings)
    scheduler = PromptScheduler(memory.bank, keys or memory.scheduler.keys, changed, seed=99)
    scheduler.load_state_dict(json.loads(json.dumps(memory.scheduler.state_dict())))
    return scheduler


def sweeps_of(scheduler, sizes):
    """The sweep in which each of these batches is drawn."""
    sweeps = []
    for size in sizes:
        scheduler.draw(size)
        sweeps.append(scheduler.sweep)
    return sweeps


def test_an_observation_gives_each_prompts_rest_and_none_for_a_prompt_outside_the_data():
    memory = memory_of(2, review_max_interval=6)
    rests = [observe(memory, {-1: N, 0: N - 1, 1: N}).review_intervals.tolist() for _ in range(4)]
    assert rests == [[0, 0, 2], [0, 0, 4], [0, 0, 6], [0, 0, 6]]


@pytest.mark.filterwarnings("error")
def test_successes_with_the_lowest_reward_rest_too():
    memory = memory_of(1, review_max_interval=8)
    observation = memory.observe(Rewards.of([0] * N, [0] * N, success=[True] * N), None)
    assert observation.review_intervals.tolist() == [2]


def test_a_prompt_that_is_solved_while_it_waits_in_a_sweep_is_not_drawn():
    memory = memory_of(6, review_max_interval=8)
    (first,) = memory.scheduler.draw(1).tolist()
    others = [key for key in range(6) if key != first]
    observe(memory, dict.fromkeys(others[1:], N))  # as pre-init would, before any draw of theirs: due in sweep 2
    assert (memory.scheduler.draw(1).tolist(), memory.scheduler.sweep) == ([others[0]], 1)
    assert (len(memory.scheduler.draw(1)), memory.scheduler.sweep) == (1, 2)


@pytest.mark.parametrize("gamma", [0, 2])
def test_when_too_few_are_due_time_moves_to_the_first_sweep_that_fills_the_batch(gamma):
    for size, sweep in [(1, 2), (2, 4), (3, 8), (4, 16)]:
        memory = memory_of(4, review_max_interval=16, degradation_gamma=gamma)
        for solved in ([3, 2, 1, 0], [2, 1, 0], [1, 0], [0]):  # so they rest for 16, 8, 4 and 2 sweeps
            observe(memory, dict.fromkeys(solved, N))
        assert (sorted(memory.scheduler.draw(size)), memory.scheduler.sweep) == (list(range(4 - size, 4)), sweep)


@pytest.mark.parametrize(
    ("sizes", "sweeps"), [([1] * 5, [1, 1, 1, 1, 2]), ([2] * 5, [1, 1, 2, 2, 3]), ([3, 4, 4], [1, 1, 2])]
)
def test_a_weighted_sweep_lasts_as_many_draws_as_there_were_prompts_due(sizes, sweeps):
    assert sweeps_of(memory_of(4, degradation_gamma=2).scheduler, sizes) == sweeps


def test_under_the_weighted_sampler_a_rest_is_counted_from_the_prompts_draw():
    memory = memory_of(2, degradation_gamma=2, review_max_interval=8)
    assert sweeps_of(memory.scheduler, [2, 2, 2]) == [1, 2, 3]
    observe(memory, {0: N, 1: N})
    assert sweeps_of(memory.scheduler, [2]) == [5]


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_schedule_takes_its_weights_from_the_bank_when_it_is_made_and_when_it_is_restored(warmup):
    memory = memory_of(2, warmup, degradation_gamma=2)
    early = PromptScheduler(memory.bank, [0, 1], memory.settings)
    observe(memory, {0: 1})
    early.load_state_dict(memory.scheduler.state_dict())
    late = PromptScheduler(memory.bank, [0, 1], memory.settings)
    assert early.weights.tolist() == late.weights.tolist() == [1 + 2 * 3 / 4, 1]


def test_a_restored_rest_goes_on_doubling_from_the_sweep_of_its_draw():
    memory = memory_of(1, review_max_interval=8)
    assert sweeps_of(memory.scheduler, [1]) == [1]
    observe(memory, {0: N})
    memory.scheduler = resumed(memory)
    assert sweeps_of(memory.scheduler, [1]) == [3]
    memory.scheduler = resumed(memory)
    assert observe(memory, {0: N}).review_intervals.tolist() == [4]
    assert sweeps_of(resumed(memory), [1]) == [7]
    assert sweeps_of(resumed(memory, review_max_interval=2), [1]) == [5]  # a lower bound takes effect at once


def test_a_restored_sweep_goes_on_with_the_prompts_that_are_still_in_the_data():
    memory = memory_of(6, review_max_interval=8)
    memory.scheduler.draw(2)
    _gone, *waiting = resumed(memory).draw(4).tolist()
    changed = resumed(memory, keys=[*reversed(waiting), "new"])
    assert ([changed.keys[position] for position in changed.draw(3)], changed.sweep) == (waiting, 1)


def test_prompts_whose_rest_ends_in_a_weighted_sweep_are_due_throughout_it():
    memory = memory_of(2, degradation_gamma=2, review_max_interval=8)
    observe(memory, {0: N, 1: N})
    assert sweeps_of(memory.scheduler, [1, 1, 1]) == [2, 2, 3]


def test_among_many_resting_prompts_the_weighted_sampler_skips_no_sweep_that_would_fill_the_batch():
    scheduler = memory_of(400, degradation_gamma=2, review_max_interval=400).scheduler
    one_due_in_each_sweep = {**scheduler.state_dict(), "due_in": np.random.default_rng(0).permutation(400) + 1}
    for size in range(1, 400, 7):
        scheduler.load_state_dict(one_due_in_each_sweep)
        assert sweeps_of(scheduler, [size]) == [size]
