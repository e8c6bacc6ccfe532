"""Rescue, anchors, protected prompts and skipping on the async trainers, and with verl's own tool loop."""

from pathlib import Path

import pytest

from support import anchored
from support.runs import SEPARATE_ASYNC, STEADY_ADAM

pytestmark = pytest.mark.slow

PREFIX_GROUPER = "actor_rollout_ref.actor.use_prefix_grouper=true"
# The check needs to see a protected response that has slipped, and an async run differs each time. So every kept
# response is drawn, by anchors too weak to repair a slip. Adam must not magnify them in an update with no other rows.
WEAK = 0.002
LET_THEM_SLIP = [
    "algorithm.anchor_row_share=2",
    "algorithm.protect_row_share=2",
    "algorithm.anchor_token_share=10",
    STEADY_ADAM,
]
TOOLS = [
    "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent",
    "actor_rollout_ref.rollout.multi_turn.enable=true",
    "actor_rollout_ref.rollout.multi_turn.format=by_length",
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=2",
    f"actor_rollout_ref.rollout.multi_turn.function_tool_path={Path(anchored.__file__).with_name('tool.py')}",
    "data.max_response_length=48",
]


@pytest.mark.parametrize(
    "trainer",
    ["trainer.v1.trainer_mode=colocate_async", f"trainer.use_v1=false {PREFIX_GROUPER}"],
    ids=["colocate_async", "RayPPOTrainer"],
)
def test_a_tools_output_is_replayed_with_no_gradient(new_run, tiny, tmp_path, trainer):
    settings = [*anchored.settings(anchored.write_protected(tmp_path), weight=WEAK), *LET_THEM_SLIP]
    run = new_run(anchored.TRUTHS, *settings, *TOOLS, *trainer.split(), ending=True).train()
    replayed = anchored.assert_anchors_and_skips(run, anchored.policies_of(run), weight=WEAK)
    for row in replayed:
        masked = [token for token, own in zip(row.response_ids, row.response_mask, strict=True) if not own]
        assert tiny.tokenizer.decode(masked) == ("[tool]" if "[tool]" in row.response else "")
    assert any("[tool]" in row.response for row in replayed)


def test_separate_async_with_two_updates_in_a_step(new_run, tmp_path):
    run = new_run(
        anchored.TRUTHS,
        *anchored.settings(anchored.write_protected(tmp_path), weight=WEAK),
        *LET_THEM_SLIP,
        *SEPARATE_ASYNC,
        "trainer.v1.separate_async.parameter_sync_step=2",
        "actor_rollout_ref.actor.fsdp_config.reshard_after_forward=true",
        ending=True,
    ).train()
    anchored.assert_anchors_and_skips(run, anchored.policies_of(run), updates=2, weight=WEAK)
    for step in run.steps:
        updates = [run.update(2 * step - 2), run.update(2 * step - 1)]
        assert all(len(mini_batches) == 1 for mini_batches in updates)
        assert all(any(any(row.advantages) and not row.counted for row in rows) for (rows,) in updates)
