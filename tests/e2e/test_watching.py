"""The memory beside an estimator of verl's own: it changes nothing, and can be turned on in mid-run."""

from collections import defaultdict

import pytest
import torch

from support.oracle import Oracle
from support.runs import SAVE_WEIGHTS, N
from support.settings import REVIEW_AND_REPLAY

# One prompt's rewards run from -2.75 to 2, far outside the default range.
TRUTHS = ["8", "8", "6", "4", "4", "2", "1", "0"]
WIDE_TRUTHS = [*TRUTHS[:-1], "4 wide"]
GRPO = ["algorithm.adv_estimator=grpo", "actor_rollout_ref.actor.ppo_mini_batch_size=2", SAVE_WEIGHTS]


@pytest.fixture(scope="module")
def stock(new_run):
    return new_run(WIDE_TRUTHS, *GRPO, "trainer.total_training_steps=4", ending=True).train()


def test_a_watched_run_has_the_stock_runs_batches_order_metrics_and_weights(stock, cli, tmp_path):
    watched = stock.sibling("watched").train("+preset=watch")
    assert watched.steps == stock.steps == [1, 2, 3, 4]
    for step in stock.steps:
        assert len(stock.mini_batches(step)) == 2
        assert watched.mini_batches(step) == stock.mini_batches(step)
        learned = {name: value for name, value in stock.metrics[step].items() if name.startswith(("actor/", "critic/"))}
        learned = {name: value for name, value in learned.items() if "perf" not in name}
        assert {name: watched.metrics[step][name] for name in learned} == learned
    torch.testing.assert_close(watched.weights(4), stock.weights(4), rtol=0, atol=0)
    assert not torch.equal(stock.weights(4)["lm_head.weight"], stock.weights(3)["lm_head.weight"])
    assert not any(name.startswith("retain/") for name in stock.metrics[1])
    assert not (stock.checkpoints / "prompt_history").exists()

    oracle = Oracle(N)
    for step in watched.steps:
        rollouts = watched.rollouts(step)
        oracle.step([(prompt, reward) for prompt, _, reward in rollouts])
        watched.assert_bank_matches(oracle, step)
        tokens = watched.history.query("step == @step").tokens.sum()
        assert tokens == pytest.approx(4 * N * watched.metrics[step]["response_length/mean"])
        assert watched.metrics[step]["retain/success_rate"] == sum(reward >= 1 for *_, reward in rollouts) / (4 * N)
        tied = [len({reward for other, _, reward in rollouts if other == prompt}) == 1 for prompt, *_ in rollouts]
        assert watched.metrics[step]["retain/zero_advantage_rollout_share"] == sum(tied) / (4 * N)
        assert watched.metrics[step]["retain/negative_advantage_share"] == pytest.approx(0.5 * (not all(tied)))
    assert sum(logged["retain/clipped_rewards"] for logged in watched.metrics.values()) == 2 * N
    assert "Pre-init" not in watched.log
    assert cli("report", watched.checkpoints, "--output", tmp_path / "report.html")[0] == 0


@pytest.mark.slow
def test_review_from_an_import_spends_its_first_sweep_on_what_was_not_mastered(stock, cli, tmp_path):
    memory = tmp_path / "memory"
    status, _, said = cli("import", stock.folder, "--data", stock.data, "--output", memory, "--success_threshold", 1)
    assert status == 0 and "8 of the 8 prompts" in said
    oracle = Oracle(N)
    latest = {}
    for step in stock.steps:
        rollouts = [(prompt, min(max(reward, 0), 1)) for prompt, _, reward in stock.rollouts(step)]
        oracle.step(rollouts)
        latest |= {prompt: [reward for other, reward in rollouts if other == prompt] for prompt, _ in rollouts}
    mastered = {prompt for prompt, rewards in latest.items() if min(rewards) == 1 and oracle.mastered(prompt)}
    assert {"p00:", "p01:"} <= mastered

    flags = ["algorithm.prompt_memory=true", f"algorithm.memory_bank_init_path={memory}"]
    flags += ["algorithm.review_max_interval=8", "algorithm.reward_range=[0,1]"]
    due = 8 - len(mastered)
    sizes = [f"data.train_batch_size={due}", f"actor_rollout_ref.actor.ppo_mini_batch_size={due}"]
    run = stock.sibling("imported").train(*flags, *sizes, "trainer.total_training_steps=1")
    assert {prompt for prompt, *_ in run.rollouts(1)} == latest.keys() - mastered
    oracle.step([(prompt, min(max(reward, 0), 1)) for prompt, _, reward in run.rollouts(1)])
    run.assert_bank_matches(oracle, 1)


@pytest.fixture(scope="module")
def switched(stock):
    own = ["algorithm.adv_estimator=reinforce_plus_plus", "algorithm.skip_zero_advantage=true"]
    own += ["algorithm.reward_range=[0,1]", "algorithm.pre_init_memory_bank=true", "trainer.total_training_steps=6"]
    return stock.resumed_at(2, *REVIEW_AND_REPLAY, *own)


@pytest.mark.slow
def test_a_stock_checkpoint_resumed_with_replay_starts_its_memory_there(switched):
    assert switched.steps == [3, 4, 5, 6] and "the memory starts at step 2" in switched.log
    first_visits = switched.history.query("step == 2")
    assert (switched.history.step.min(), first_visits["count"].tolist()) == (2, [N] * len(WIDE_TRUTHS))
    oracle = Oracle(N)
    oracle.step(switched.scored()[: N * len(WIDE_TRUTHS)])
    replays = 0
    for step in switched.steps:
        oracle.step([(prompt, reward) for prompt, _, reward in switched.rollouts(step)])
        switched.assert_bank_matches(oracle, step)
        replays += len(switched.real_and_replayed(step)[1])
    assert replays and not list(switched.checkpoints.glob("pre_init_*"))


@pytest.mark.slow
def test_rows_that_were_spared_their_forward_pass_get_it_if_they_have_an_advantage(stock, switched):
    """REINFORCE++ has no baseline for each group, so equal rewards still have an advantage."""
    policies = {3: stock.policy(2)} | {step: switched.policy(step - 1) for step in (4, 5, 6)}
    groups_with_equal_rewards = 0
    for step, policy in policies.items():
        real, _ = switched.real_and_replayed(step)
        assert len(real) == 4 * N
        for row in real:
            assert row.old_log_probs == pytest.approx(row.log_probs_under(policy).tolist(), abs=1e-4)
        rewards = defaultdict(set)
        for prompt, _, reward in switched.rollouts(step):
            rewards[prompt].add(reward)
        groups_with_equal_rewards += sum(len(distinct) == 1 for distinct in rewards.values())
    assert groups_with_equal_rewards


@pytest.mark.slow
def test_an_async_stock_checkpoint_with_groups_in_flight_gains_a_memory(new_run):
    settings = ["trainer.v1.trainer_mode=colocate_async", "trainer.total_training_steps=1"]
    stock = new_run(TRUTHS, "algorithm.adv_estimator=grpo", *settings, ending=True).train()
    memory = [*REVIEW_AND_REPLAY, "algorithm.pre_init_memory_bank=true"]
    switched = stock.resumed_at(1, *memory, "trainer.total_training_steps=4")
    oracle = Oracle(N)
    for step in switched.steps:
        switched.real_and_replayed(step)
        oracle.step([(prompt, reward) for prompt, _, reward in switched.rollouts(step)])
    visits = switched.history.merge(switched.prompts, on="key").groupby("text").size()
    assert visits.to_dict() == {f"p{index:02}:": 1 + oracle.visits.get(f"p{index:02}:", 0) for index in range(8)}


@pytest.mark.slow
def test_ppo_with_a_critic_one_rollout_a_prompt_and_a_pre_init_chunk_that_fails(new_run):
    run = new_run(
        [*TRUTHS, "4 broken"],  # alone in pre-init's last chunk, and in no batch
        "data.shuffle=false",
        "algorithm.adv_estimator=gae",
        "algorithm.prompt_memory=true",
        "algorithm.pre_init_memory_bank=true",
        "actor_rollout_ref.rollout.n=1",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
        "trainer.critic_warmup=2",
        "trainer.total_training_steps=3",
        "actor_rollout_ref.model.external_lib=null",
    ).train()
    assert "1 prompts got no valid reward" in run.log
    oracle = Oracle(2)
    oracle.step(run.scored()[: len(TRUTHS)])
    assert run.steps == [1, 2, 3]
    for step in run.steps:
        oracle.step([(prompt, reward) for prompt, _, reward in run.rollouts(step)])
        run.assert_bank_matches(oracle, step)
        assert {"critic/vf_loss", "retain/mastered_share"} <= set(run.metrics[step])
    assert ["actor/pg_loss" in logged for logged in run.metrics.values()] == [False, True, True]
