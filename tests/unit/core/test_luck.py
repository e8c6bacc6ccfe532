"""Which answers can be guessed, and what `keep_max_luck` does with their successes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from retain_grpo.core.anchors import draw_anchors
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.luck import Answer, guess_chances, successes_beyond_luck
from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.settings import MemorySettings
from support.memories import memory_of, observe


def test_a_guess_hits_as_often_as_the_sources_other_prompts_share_the_answer():
    truths = {"quiz": "AAABB", "sums": "A12", "sandbox": "xxx", "lone": "A"}
    answers = {
        f"{source}{at}": Answer(source, truth, at) for source in truths for at, truth in enumerate(truths[source])
    }
    assert guess_chances(answers) == {"quiz0": 0.5, "quiz1": 0.5, "quiz2": 0.5, "quiz3": 0.25, "quiz4": 0.25}


def test_copies_of_a_question_are_not_other_questions_with_its_answer():
    assert (
        guess_chances({copy: Answer("maths", f"answer {copy % 2}", f"question {copy % 2}") for copy in range(128)})
        == {}
    )


@pytest.mark.parametrize("n", [8, 16, 64])
def test_an_answer_as_common_as_gsm8ks_commonest_is_anchored_in_groups_of_any_size(n):
    memory = PromptMemory(PromptMemoryBank(n), range(100), MemorySettings(anchor_weight=1, keep_max_luck=0.1))
    memory.find_guessable({key: Answer("maths", max(key, 3), key) for key in range(100)})
    memory.observe(Rewards.of([0] * n, [1] * n), lambda rows: [KeptResponse.of([1], [2])] * len(rows))
    assert draw_anchors(memory, n, 1000) == [0]


@pytest.mark.parametrize(("chance", "needed"), [(0.01, 1), (0.02, 2), (0.1, 3), (0.25, 5), (0.5, 7), (0.9, 8)])
def test_the_successes_that_eight_guesses_reach_one_time_in_ten(chance, needed):
    assert successes_beyond_luck(chance, 8, 0.1) == needed


@given(st.floats(1e-6, 0.999), st.integers(2, 128), st.floats(0.001, 0.999))
def test_they_are_the_fewest_beyond_the_binomial_tail(chance, rollouts, max_luck):
    needed = successes_beyond_luck(chance, rollouts, max_luck)
    assert 1 <= needed <= rollouts
    assert needed == rollouts or binom.sf(needed - 1, rollouts, chance) <= max_luck + 1e-9
    assert needed == 1 or binom.sf(needed - 2, rollouts, chance) > max_luck - 1e-9


def with_a_common_answer(**settings):
    """Prompts 0 to 2 share an answer, which a guess hits one time in four. Four guesses: 2 hits 26%, 3 hits 5%."""
    memory = memory_of(9, anchor_weight=1, anchor_row_share=9, **settings)
    memory.find_guessable({key: Answer("quiz", max(key, 2), key) for key in range(9)})
    return memory


def test_a_success_that_luck_explains_counts_but_is_not_kept_and_leaves_the_earlier_one():
    memory = with_a_common_answer(keep_max_luck=0.1)
    observe(memory, {0: 2, 1: 3, 3: 1}, response=[1])
    assert (list(memory.kept), memory.bank.mean(0)) == ([1, 3], 0.5)
    observe(memory, {1: 2}, response=[2])
    assert memory.kept[1].response_ids.tolist() == [1]


@pytest.mark.parametrize(("max_luck", "anchored"), [(0.1, [3]), (0.7, [0, 3]), (None, [0, 3])])
def test_a_guessable_prompt_is_never_anchored(max_luck, anchored):
    memory = with_a_common_answer(keep_max_luck=max_luck)
    observe(memory, {0: 4, 3: 1})
    assert sorted(draw_anchors(memory, 4, 1000)) == anchored


def test_a_protected_prompt_is_kept_and_anchored_however_guessable():
    memory = with_a_common_answer(keep_max_luck=0.1)
    memory.protect([0])
    observe(memory, {0: 1, 1: 4})
    assert draw_anchors(memory, 4, 1000) == [0]


def test_a_prompt_is_guessable_once_it_needs_two_successes():
    memory = memory_of(41, rescue=True, keep_max_luck=0.1)
    # A guess hits one time in twenty. Four guesses: 1 hit 19%, 2 hits 1%.
    memory.find_guessable({key: Answer("quiz", max(key, 2), key) for key in range(41)})
    assert memory.guessable == {0: 2, 1: 2, 2: 2}
