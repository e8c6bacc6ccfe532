"""Review, rescue and rehearsal under `ema_grpo`, through the real entry point."""

from collections import Counter

import pytest

from support.oracle import Oracle
from support.runs import N, pre_initialised
from support.scripted import score
from support.settings import REPLAY_WEIGHT, REVIEW_AND_REPLAY

TRUTHS = ["8", "8", "8", "8", "2", "2", "2", "2", "1", "0", "0", "0"]


@pytest.fixture(scope="module")
def run(new_run):
    return new_run(TRUTHS, *REVIEW_AND_REPLAY, "trainer.total_training_steps=8", ending=True).train()


def test_resting_prompts_get_no_rollouts(run):
    visited_at = [
        [step for step in run.steps if any(r[0] == f"p{i:02}:" for r in run.rollouts(step))] for i in range(12)
    ]
    # Pre-init rests the four solved prompts through sweep 1, which is steps 1 and 2. Solved in sweep 2, they next
    # come in sweep 6, after the run's end.
    for steps in visited_at[:4]:
        assert len(steps) == 1 and 3 <= steps[0] <= 5
    assert all(len(steps) >= 3 for steps in visited_at[4:])


def test_kept_responses_reach_the_actor_with_their_advantage_and_nothing_else(run):
    oracle = pre_initialised(Oracle(N), run, len(TRUTHS) * N)
    ever_solved, kinds = {prompt for prompt, mu in oracle.mu.items() if mu}, Counter()
    for step in run.steps:
        rollouts, (real, replayed), logged = run.rollouts(step), run.real_and_replayed(step), run.metrics[step]
        assert len(real) == 4 * N
        assert logged["critic/score/mean"] == pytest.approx(sum(reward for *_, reward in rollouts) / (4 * N))
        assert logged["training/rollout_probs_diff_max"] < 1e-4
        assert sum(row.counted for row in real) == pytest.approx(4 * N * logged["response_length/mean"])
        advantage = oracle.step([(prompt, reward) for prompt, _, reward in rollouts])
        run.assert_bank_matches(oracle, step)
        solved = {prompt for prompt, _, reward in rollouts if reward}
        needs_rescue = {prompt for prompt, *_ in rollouts} & ever_solved - solved
        ever_solved |= solved

        for row in real:
            reward = score(row.prompt, TRUTHS[int(row.prompt[1:3])], row.response)
            assert row.advantage == pytest.approx(advantage(row.prompt, reward), abs=1e-6)
        rescued, rehearsed = [], []
        for row in replayed:
            assert score(row.prompt, TRUTHS[int(row.prompt[1:3])], row.response) == 1
            if row.advantage == REPLAY_WEIGHT:
                assert oracle.mastered(row.prompt)
                rehearsed.append(row.prompt)
            else:
                assert row.advantage == pytest.approx(REPLAY_WEIGHT * advantage(row.prompt, 1), abs=1e-6)
                rescued.append(row.prompt)
        assert sorted(rescued) == sorted(needs_rescue)
        assert len(set(rehearsed)) == len(rehearsed) <= 4
        assert (logged["retain/rescued_groups"], logged["retain/rehearsed_responses"]) == (len(rescued), len(rehearsed))
        kinds.update(rescued=len(rescued), rehearsed=len(rehearsed), rehearsed_first=len(rehearsed) * (step == 1))
    assert min(kinds.values()) > 0, kinds


def test_resume_is_exact(run):
    run.resumed_at(3).assert_same_as(run)
