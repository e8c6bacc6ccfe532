"""Review and rescue under other estimators, with what real recipes add to them."""

import statistics
from collections import Counter, defaultdict
from itertools import chain

import pytest

from retain_grpo.store import checkpoint
from support.runs import N
from support.scripted import score
from support.settings import REPLAY_WEIGHT, REVIEW_AND_REPLAY

SHAPED = ["8 shaped unsound", *(f"{eighths} shaped" for eighths in (8, 8, 8, 2, 2, 1, 1, 1, 1, 1, 0))]
UNSOUND = "p00:"  # always solved, by responses that the reward function refuses for replay


def shaped_score(row):
    return score(row.prompt, SHAPED[int(row.prompt[1:3])], row.response)


def rloo(reward, group):
    return reward - (sum(group) - reward) / (len(group) - 1)


def maxrl(reward, group):
    return (reward - statistics.mean(group)) / (max(statistics.mean(group), 1 / N) + 1e-6)


def assert_trains_as_specified(run, estimator):
    """Real rows have the estimator's advantages. Replays have 3 units, weight 1, and no part in the denominator."""
    unit = estimator(1, [1] + [0] * (N - 1))
    pre_init = run.scored()[: len(SHAPED) * N]
    solved_before = {prompt for prompt, reward in pre_init if reward >= 0.6}
    has_rescued = set()  # the prompts whose kept response has had its one use
    kinds = Counter()
    for step in run.steps:
        real, replayed = run.real_and_replayed(step)
        groups = defaultdict(list)
        for row in real:
            groups[row.prompt].append(shaped_score(row)["score"])
        for row in real:
            expected = estimator(shaped_score(row)["score"], groups[row.prompt])
            assert row.advantage == pytest.approx(expected, abs=1e-4)
        assert any(abs(weight - 1) > 0.1 for row in real for weight in row.rollout_is_weights)
        for row in replayed:
            assert shaped_score(row)["acc"] and row.prompt != UNSOUND
            assert row.advantages == pytest.approx([REPLAY_WEIGHT * unit] * len(row.response_ids), rel=1e-5)
            assert row.rollout_is_weights == [1] * len(row.response_ids)

        solved = {row.prompt for row in real if shaped_score(row)["acc"]}
        failed = set(groups) & solved_before - solved
        needs_rescue = failed - has_rescued
        has_rescued = (has_rescued | needs_rescue) - solved
        solved_before |= solved
        assert sorted(row.prompt for row in replayed) == sorted(needs_rescue)
        logged = run.metrics[step]
        assert logged["retain/rescued_groups"] == len(needs_rescue)
        kinds.update(rescued=len(needs_rescue), not_again=len(failed - needs_rescue))
        of_replays = sum(abs(advantage) for row in replayed for advantage in row.advantages)
        of_real = sum(abs(advantage) for row in real for advantage in row.advantages)
        assert logged["retain/replay_advantage_share"] == pytest.approx(of_replays / (of_replays + of_real), rel=1e-4)

        # Two optimiser steps of 2 x N real rows each, as without us. verl's metrics are of those rows alone.
        assert [sum(row.counted > 0 for row in rows) for rows in run.mini_batches(step)] == [2 * N, 2 * N]
        assert logged["critic/score/mean"] == pytest.approx(statistics.mean(chain(*groups.values())))
        assert logged["critic/advantages/max"] == pytest.approx(max(row.advantage for row in real))
        assert logged["response_length/mean"] == pytest.approx(statistics.mean(row.counted for row in real))
    assert kinds["rescued"] and kinds["not_again"], kinds

    kept = checkpoint.read(run.checkpoints / f"global_step_{run.steps[-1]}").kept
    text_of = dict(zip(run.prompts.key, run.prompts.text, strict=True))
    assert UNSOUND in solved_before and "algorithm.keep_key is" not in run.log
    uses = {text_of[key]: kept.entry(key).rescues for key in kept}
    assert uses == {prompt: int(prompt in has_rescued) for prompt in solved_before - {UNSOUND}}


# top_k makes the sampler's probabilities differ from the actor's, so that real rows get weights other than 1.
RECIPE = [
    *REVIEW_AND_REPLAY,
    "algorithm.pre_init_memory_bank=true",
    "algorithm.rescue_max_uses=1",
    "algorithm.keep_key=sound",
    "algorithm.rollout_correction.rollout_is=token",
    "actor_rollout_ref.rollout.top_k=40",
    "actor_rollout_ref.actor.ppo_mini_batch_size=2",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
    "actor_rollout_ref.actor.optim.lr=1e-3",
    "trainer.total_training_steps=8",
]


@pytest.mark.slow
def test_rloo_on_two_ranks_with_rollout_correction_and_a_shaped_reward(new_run):
    run = new_run(SHAPED, "algorithm.adv_estimator=rloo", "trainer.n_gpus_per_node=2", *RECIPE, ending=True).train()
    assert_trains_as_specified(run, rloo)
    resumed = run.resumed_at(5)
    resumed.assert_same_as(run, rounding=1e-5)
    for step in resumed.steps:
        assert resumed.metrics[step]["retain/rescued_groups"] == run.metrics[step]["retain/rescued_groups"]
    assert "The settings differ" not in resumed.log


def test_maxrl_on_ray_trainer_with_a_kl_loss(new_run):
    own = ["algorithm.adv_estimator=maxrl", "trainer.use_v1=false", "actor_rollout_ref.actor.use_kl_loss=true"]
    run = new_run(SHAPED, *own, *RECIPE, "trainer.total_training_steps=14", ending=True).train()
    assert_trains_as_specified(run, maxrl)
    assert all(row.kl == 0 for row in run.real_and_replayed(6)[1])


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["grpo", "ema_grpo"])
def test_dapo_filtering_with_its_overlong_penalty_and_replay(new_run, estimator):
    truths = ["8", "8", "8", "4", "4", "4", "4", "2", "1", "1", "1", "1", "0", "0"]
    overlong = "+reward.reward_kwargs.overlong_buffer_cfg"
    run = new_run(
        truths,
        f"algorithm.adv_estimator={estimator}",
        *REVIEW_AND_REPLAY,
        "algorithm.pre_init_memory_bank=true",
        "algorithm.filter_groups.enable=true",
        "algorithm.filter_groups.metric=acc",
        "reward.reward_manager.name=dapo",
        "+reward.reward_kwargs.max_resp_len=24",
        f"{overlong}={{enable: true, len: 22, penalty_factor: 1.0, log: false}}",
        "actor_rollout_ref.actor.optim.lr=1e-3",
        "actor_rollout_ref.actor.use_dynamic_bsz=true",
        "trainer.total_training_steps=5",
        ending=True,
    ).train()

    # Every rollout that was scored is in the history once, though verl trained on only the mixed groups.
    visits = run.history.merge(run.prompts).groupby("text")[["count", "successes"]].sum()
    assert visits["count"].to_dict() == Counter(prompt for prompt, _ in run.scored())
    assert visits.successes[visits.successes > 0].to_dict() == Counter(each for each, right in run.scored() if right)
    dropped = sum(logged["retain/dropped_rollouts"] for logged in run.metrics.values())
    assert dropped == len(run.scored()) - N * (len(truths) + 4 * len(run.steps)) > 0

    assert min(reward for step in run.steps for *_, reward in run.rollouts(step)) < 0, "no rollout was penalised"
    rescued = 0
    for step in run.steps:
        real, replayed = run.real_and_replayed(step)
        failed = set(run.history.merge(run.prompts).query(f"step == {step} and successes == 0").text)
        assert not failed & {row.prompt for row in real}
        rescues = [row for row in replayed if row.prompt in failed]
        assert len(rescues) == run.metrics[step]["retain/rescued_groups"]
        assert all(score(row.prompt, truths[int(row.prompt[1:3])], row.response) for row in replayed)
        if estimator == "grpo":
            assert [row.advantage for row in replayed] == pytest.approx([REPLAY_WEIGHT * 1.5] * len(replayed), rel=1e-5)
        rescued += len(rescues)
    assert rescued
