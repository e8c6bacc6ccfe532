"""`ema_grpo` on RayPPOTrainer and on the async trainers."""

import copy

import pytest

from support.oracle import Oracle
from support.runs import SEPARATE_ASYNC, N, pre_initialised

pytestmark = pytest.mark.slow

TRUTHS = ["8", "7", "7", "7", "7", "4", "2", "1", "0"]


def started(run, **settings):
    return pre_initialised(Oracle(N, **settings), run, len(TRUTHS) * N)


def test_ray_trainer_with_the_sampler_review_reactive_kl_and_no_filter(new_run):
    run = new_run(
        TRUTHS,
        "trainer.use_v1=false",
        "trainer.total_epochs=3",
        "trainer.test_freq=5",
        "algorithm.degradation_gamma=1",
        "algorithm.review_max_interval=2",
        "algorithm.mastery_filter=disabled",
        "algorithm.use_kl_in_reward=true",
        "algorithm.kl_ctrl.kl_coef=0.1",
        "algorithm.kl_gamma=2",
    ).train()
    rows = run.assert_follows(started(run, mastery_filter="disabled", kl_gamma=2), kl_coef=0.1)
    assert any(abs(row.advantage + 0.1 * row.kl) > 0.05 for row, mastered in rows if mastered)
    assert "retain/mastered_share" in run.metrics[6]
    run.resumed_at(4).assert_same_as(run)  # an epoch's end, where verl skips its own loader state


SEPARATE = [*SEPARATE_ASYNC, "trainer.v1.separate_async.parameter_sync_step=1"]


@pytest.mark.parametrize("mode", [["trainer.v1.trainer_mode=colocate_async"], SEPARATE], ids=["colocate", "separate"])
def test_async_trainers_train_and_resume(new_run, mode):
    run = new_run(TRUTHS, *mode, "algorithm.degradation_gamma=1", "trainer.total_training_steps=4").train()
    oracle = started(run)
    run.assert_follows(oracle, steps=[1, 2])
    at_checkpoint = copy.deepcopy(oracle)
    run.assert_follows(oracle, steps=[3, 4])
    # Which rollouts finish first is a race here, so the resumed run is held to the oracle and not to its twin.
    resumed = run.resumed_at(2)
    assert resumed.steps == [3, 4]
    resumed.assert_follows(at_checkpoint)


@pytest.mark.parametrize("trainer", ["trainer.use_v1=true", "trainer.use_v1=false"])
def test_val_only_with_no_validation_before_training_trains_with_the_whole_memory(new_run, trainer):
    """verl reads `val_only` only after that validation."""
    truths = ["8", "4", "2", "0"]
    run = new_run(truths, trainer, "trainer.val_only=true", "trainer.val_before_train=false")
    run.train("trainer.total_training_steps=1")
    assert len(run.scored()) == 2 * N * len(truths)
    run.assert_follows(pre_initialised(Oracle(N), run, N * len(truths)))
