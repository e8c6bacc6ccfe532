"""The synthetic tasks reward what the manual says."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from benchmarks.common.policy import response_mask
from benchmarks.common.problems import ProblemSet
from benchmarks.common.transformer import END
from benchmarks.retention.catalogue import TASKS
from benchmarks.tasks.chain import Chain, _Facts
from benchmarks.tasks.path import Graph, Path
from benchmarks.tasks.running_sums import question, working
from benchmarks.training import path_reward
from benchmarks.training.as_gpt2 import as_gpt2

pytestmark = pytest.mark.slow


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


def test_a_paths_target_is_two_to_six_edges_away_and_its_listed_walk_is_a_shortest():
    graph = Graph.of(1)
    assert all(len({node, *near}) == 4 and near[0] == (node + 1) % 200 for node, near in enumerate(graph.neighbours))
    split = Path().split(1, 300, 100)
    assert len({problem.prompt for problem in split.training + split.held_out}) == 400
    for problem in split.training:
        target, source = problem.prompt
        reached, edges = {source}, 0
        while target not in reached:
            reached, edges = set(graph.neighbours[list(reached)].ravel()), edges + 1
        assert 2 <= edges <= 6 and problem.answers[0].index(200) == edges


def test_a_walk_is_right_if_it_follows_edges_and_ends_on_the_target_within_eight():
    graph = Graph.of(0)
    elsewhere = next(node for node in range(20, 200) if node not in graph.neighbours[1] and node != 3)
    cases = [  # the target, the walk from node 0, and whether it is right
        (3, [1, 2, 3], True),
        (8, [1, 2, 3, 4, 5, 6, 7, 8], True),
        (9, [1, 2, 3, 4, 5, 6, 7, 8, 9], False),
        (3, [1, 2, 3, 4], False),
        (3, [], False),
        (elsewhere + 1, [1, elsewhere, elsewhere + 1], False),
    ]
    for target, walk, right in cases:
        padded = np.array([walk + [200] * (9 - len(walk))])
        assert graph.are_right(np.array([[target, 0]]), padded).tolist() == [right]
        assert path_reward.compute_score(path_reward.as_text(walk), f"0 {target} 0") == right


def test_pretraining_takes_a_shortest_edge_with_its_chance_and_otherwise_any():
    graph = Graph.of(0)
    prompts, walks = map(np.concatenate, zip(*islice(Path().lessons(0), 60), strict=True))
    target, source = prompts.T
    remaining = graph.distance[graph.neighbours[source], target[:, None]]
    expected = 0.55 + 0.45 * (remaining == remaining.min(axis=1, keepdims=True)).mean()
    assert (graph.distance[walks[:, 0], target] == remaining.min(axis=1)).mean() == pytest.approx(expected, abs=0.02)


def test_the_policy_of_path_is_the_same_as_a_gpt2():
    policy = Path().untrained_policy()
    policy.head[1].bias.data.zero_()
    prompts, walks = next(Path().lessons(0))
    new_ids = np.random.default_rng(0).permutation(201)
    ids = torch.from_numpy(new_ids[np.hstack([prompts, walks])])
    logits = as_gpt2(policy, new_ids.tolist(), 201)(ids).logits[:, 1:-1]
    found = logits.log_softmax(dim=-1).gather(2, ids[:, 2:, None])[..., 0].detach().numpy()
    assert found * response_mask(walks, 200) == pytest.approx(policy.score(prompts, walks), abs=1e-4)
