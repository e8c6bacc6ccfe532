"""The synthetic tasks reward what the manual says."""

from collections import Counter

import numpy as np
import pytest

from retain_grpo.bench.common.problems import ProblemSet
from retain_grpo.bench.common.transformer import END
from retain_grpo.bench.retention.catalogue import TASKS
from retain_grpo.bench.tasks.chain import Chain, _Facts
from retain_grpo.bench.tasks.running_sums import question, working


def training_set(task, seed=0):
    return ProblemSet(task.split(seed, 512, 500).training, END)


def test_the_reward_ignores_free_tokens():
    data = training_set(TASKS["long_addition"].problems)
    total = int(data.prompts[0] @ [10, 1, 10, 1])
    right, wrong = ([int(digit) for digit in f"{number:03}"] for number in (total, total + 1))
    responses = np.array([[1] * 12 + right, [7] * 12 + right, [1] * 12 + wrong, right + [END] * 12])
    assert data.rewards(np.zeros(4, dtype=int), responses).tolist() == [1, 1, 0, 0]


def test_a_chain_follows_permutations_that_held_out_prompts_share():
    split = Chain().split(3, 512, 500)
    assert len({problem.prompt for problem in split.training + split.held_out}) == 1012
    facts = {}
    for problem in split.training + split.held_out:
        operations = [token for token in problem.prompt[:-1] if token != END]
        (answer,) = problem.answers
        assert 3 <= len(operations) <= 8 and set(answer[len(operations) :]) == {END}
        for operation, before, after in zip(operations, (problem.prompt[-1], *answer), answer, strict=False):
            assert facts.setdefault((operation, before), after) == after
    assert 380 < len(facts) == len({(operation, after) for (operation, _), after in facts.items()}) <= 400


def test_a_running_sum_shows_each_step():
    assert question([7, 5, 3, 9]) + working([7, 5, 3, 9]) == "7+5+3+9: 7+5=12, 12+3=15, 15+9=24\n"


def test_pretraining_shows_each_fact_rightly_with_its_chance():
    facts = _Facts.of(0)
    assert Counter(facts.chance.ravel().tolist()) == {0.995: 272, 0.6: 48, 0.1: 32, 0.003: 48}
    operation, value = np.argwhere(facts.chance == 0.6)[0]
    prompts = np.tile([END + 1 + operation, *[END] * 7, value], (4000, 1))
    shown = Counter(facts.follow(prompts, np.random.default_rng(0))[:, 0].tolist())
    assert len(shown) == 2 and shown[facts.right[operation, value]] == pytest.approx(2400, abs=120)


@pytest.mark.parametrize(("guessable", "rewards"), [(False, [1, 0, 0, 0]), (True, [1, 1, 0, 0])])
def test_a_wrong_chain_with_the_right_end_wins_only_where_it_can_be_guessed(guessable, rewards):
    sound = [token for token in Chain().split(0, 512, 500).training[0].answers[0] if token != END]
    lucky = [(sound[0] + 1) % 10, *sound[1:]]
    data = training_set(Chain(guessable))
    responses = data.padded([sound, lucky, [*sound[:-1], (sound[-1] + 1) % 10], sound[-1:]])
    assert data.rewards(np.zeros(4, dtype=int), responses).tolist() == rewards
    assert data.is_lucky(np.zeros(2, dtype=int), responses[:2]).tolist() == [False, True]


def test_the_long_chain_has_the_same_values_after_39_free_tokens_each():
    short = training_set(Chain()).answers
    data = training_set(TASKS["long_chain"].problems)
    responses = np.where(np.repeat(short, 40, axis=1)[:, :321] == END, END, 5)
    responses[:, 39::40] = short[:, :8]
    assert data.rewards(np.arange(512), responses).all()
    responses[:, 79] = (responses[:, 79] + 1) % 10
    assert not data.rewards(np.arange(512), responses).any()


def test_the_two_stages_share_no_operation():
    even, odd = (set(training_set(Chain(parity=parity)).prompts[:, :-1].ravel()) - {END} for parity in (0, 1))
    assert len(even) == len(odd) == 20 and not even & odd
