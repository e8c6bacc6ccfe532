"""Overrides whose values the tests rely on. They name every such key, so that the presets can be tuned freely."""

REPLAY_WEIGHT = 3.0
# Solved prompts rest. Every failed group with a kept response is rescued.
REVIEW_AND_REPLAY = [
    "algorithm.prompt_memory=true",
    "algorithm.review_max_interval=32",
    "algorithm.rescue=true",
    "algorithm.rescue_max_uses=null",
    f"algorithm.rescue_weight={REPLAY_WEIGHT}",
]
# Rescue, anchors and skipping, with no pre-init and no review. The floor replays a response that has not slipped.
ANCHORED_GRPO = [
    "algorithm.adv_estimator=grpo",
    "algorithm.pre_init_memory_bank=false",
    "algorithm.skip_zero_advantage=auto",
    "algorithm.rescue=true",
    "algorithm.anchor_weight=6.4",
    "algorithm.anchor_floor=0.3",
    "algorithm.anchor_row_share=0.5",
]
