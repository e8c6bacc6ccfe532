"""The default method, warm-up and soft mastery, through `python -m verl.trainer.main_ppo`."""

import math

import pytest

from support.oracle import Oracle, is_valid
from support.runs import N, pre_initialised

# Ten prompts in batches of four: pre-init ends with a partial batch. A crash shortens a group, and verl pads it.
TRUTHS = ["8", "8", "7", "4", "4 nan", "4 none", "4 crash", "8 crash", "1", "0"]


@pytest.fixture(scope="module")
def default_run(new_run):
    return new_run(TRUTHS, "trainer.total_training_steps=6", "data.dataloader_num_workers=2").train()


def oracle_after_pre_init(run):
    in_steps = sum(len(run.rollouts(step)) for step in run.steps)
    return pre_initialised(Oracle(N), run, len(run.scored()) - in_steps)


def test_advantages_at_the_actor_and_the_saved_bank_follow_from_the_logged_rewards(default_run):
    oracle = oracle_after_pre_init(default_run)
    assert list(oracle.visits.values()) == [1] * len(TRUTHS)
    rows = default_run.assert_follows(oracle)
    assert {row.advantage for row, mastered in rows if mastered} == {0}
    assert any(row.advantage for row, _ in rows)
    assert sum(default_run.actor_rows(step)[1] for step in default_run.steps) > 0, "no step was padded"
    invalid = {
        prompt for step in default_run.steps for prompt, _, reward in default_run.rollouts(step) if math.isnan(reward)
    }
    assert invalid == {"p04:", "p05:"}


def test_metrics_reach_verls_loggers(default_run):
    oracle = oracle_after_pre_init(default_run)
    assert list(default_run.metrics) == [1, 2, 3, 4, 5, 6]
    for step, logged in default_run.metrics.items():
        before = set(filter(oracle.mastered, oracle.mu))
        rollouts = [(prompt, reward) for prompt, _, reward in default_run.rollouts(step)]
        oracle.step(rollouts)
        after, rows = set(filter(oracle.mastered, oracle.mu)), default_run.actor_rows(step)[0]
        assert logged["retain/mastered_share"] == len(after) / len(TRUTHS)
        assert (logged["retain/entered_mastery"], logged["retain/left_mastery"]) == (
            len(after - before),
            len(before - after),
        )
        assert logged["retain/regressed_share"] == sum(oracle.mu[key] < oracle.mu0[key] for key in oracle.mu) / len(
            TRUTHS
        )
        assert logged["retain/invalid_rewards"] == 4 * N - sum(is_valid(reward) for _, reward in rollouts)
        assert logged["retain/zero_advantage_rollout_share"] == pytest.approx(
            sum(not row.advantage for row in rows) / len(rows)
        )
        assert logged["training/rollout_probs_diff_max"] < 1e-4, "the rollout server has other weights than the actor"


def test_resuming_repeats_the_unbroken_run_and_the_checkpoints_bank_wins(default_run):
    default_run.resumed_at(3, f"algorithm.memory_bank_init_path={default_run.bank_path(1)}").assert_same_as(default_run)


@pytest.mark.slow
def test_an_agent_run_counts_once_by_its_last_output_and_warm_up_gives_way_to_soft_mastery(new_run):
    run = new_run(
        ["8", "4", "5", "3"],
        "actor_rollout_ref.rollout.agent.default_agent_loop=several_outputs",
        "algorithm.pre_init_memory_bank=false",
        "algorithm.ema_warmup_steps=2",
        "algorithm.mastery_soft_alpha=0.5",
        "trainer.total_training_steps=3",
    ).train()
    oracle = Oracle(N, warmup=2, soft=0.5)
    for step in run.steps:
        everything = run.rollouts(step)
        answers = [(prompt, reward) for prompt, response, reward in everything if set(response) != {"#"}]
        assert (len(answers), len(everything)) == (4 * N, 6 * N)
        advantage = oracle.step(answers)
        expected = sorted((prompt, response, advantage(prompt, reward)) for prompt, response, reward in everything)
        actual = sorted((row.prompt, row.response, row.advantage) for row in run.actor_rows(step)[0])
        assert [row[2] for row in actual] == pytest.approx([row[2] for row in expected], abs=1e-6)
        run.assert_bank_matches(oracle, step)
    assert [logged["retain/unseen_prompts"] for logged in run.metrics.values()] == [4, 0, 0]
