"""A run is fooled by its reward function, and resumes under a corrected one. Both return numpy scalars."""

import zlib

import pytest

from retain_grpo.store import checkpoint
from support.rewards import write_reward
from support.settings import ANCHORED_GRPO

pytestmark = pytest.mark.slow

FOOLED = "np.float32(1)"
CORRECTED = "dict.fromkeys(['score', 'acc'], np.bool_(__import__('zlib').crc32(solution_str.encode()) % 2))"
# Enough anchors to replay every kept response at every step.
EVERY_REPLAY = [*ANCHORED_GRPO, "algorithm.anchor_row_share=1", "algorithm.anchor_token_share=10"]


def replayed(run, step):
    """Real rows with no advantage are skipped, so only the denominator tells replays from real rows."""
    return [row.response for row in run.actor_rows(step)[0] if not row.counted]


def is_right(text):
    return zlib.crc32(text.encode()) % 2 == 1


@pytest.fixture(scope="module")
def runs(new_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    reward = f"reward.custom_reward_function.path={write_reward(folder, FOOLED)}"
    fooled = new_run(["8"] * 12, *EVERY_REPLAY, reward, ending=True)
    fooled.train("trainer.total_training_steps=3", "trainer.max_actor_ckpt_to_keep=2")
    write_reward(folder, CORRECTED)
    return fooled, fooled.resumed_at(3, "trainer.total_training_steps=5")


def test_no_stale_response_reaches_the_actor(runs):
    fooled, corrected = runs
    before = replayed(fooled, 3)
    right = set(filter(is_right, before))
    assert len(before) == 12 and 0 < len(right) < 12
    assert f"{sum(not is_right(text) for text in before)} dropped, since they no longer succeed" in corrected.log
    assert corrected.steps == [4, 5]
    after = [text for step in corrected.steps for text in replayed(corrected, step)]
    assert all(map(is_right, after)) and right & set(after)


def test_numpy_rewards_count(runs):
    for run in runs:
        for step in run.steps:
            assert len(run.rollouts(step)) == 16
            assert run.metrics[step]["retain/invalid_rewards"] == run.metrics[step]["retain/unkept_responses"] == 0


def test_our_state_goes_with_the_weights_that_verl_rotates(runs, cli):
    fooled, _ = runs
    with_weights = sorted(path.parent for path in fooled.checkpoints.glob("*/actor"))
    assert checkpoint.with_state(fooled.checkpoints) == with_weights
    assert [len(checkpoint.read(folder).kept) for folder in with_weights] == [8, 12]
    assert "Showing 12 of 12" in cli("kept", fooled.checkpoints, "list")[1]
