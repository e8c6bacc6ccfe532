"""The summary at the end of the log."""

from omegaconf import OmegaConf

from retain_grpo.training.step.closing import Totals, closing_lines
from support.memories import memory_of, observe

CONFIG = OmegaConf.create({"trainer": {"default_local_dir": "/runs/my run", "rollout_data_dir": None}})
REPORT = "To see what was learned and forgotten, run: retain-grpo report '/runs/my run'"


def source_of(key):
    return "sums" if key < 3 else "code"


def test_it_sums_the_steps_and_averages_each_protected_sources_latest_slips():
    memory = memory_of(0, anchor_weight=1.0)
    memory.protect(range(5))
    observe(memory, {0: 4, 1: 4, 2: 0, 3: 4, 4: 0})
    memory.kept.entry(0).slip = 0.1
    memory.kept.entry(1).slip = 0.4
    totals = Totals()
    totals.add(7, 1000, {"skipped_token_share": 0.5, "replayed_token_share": 0.1, "replay_advantage_share": 0.1})
    totals.add(8, 3000, {"skipped_token_share": 0.9, "replayed_token_share": 0.3, "replay_advantage_share": 0.3})
    assert list(closing_lines(totals, memory, source_of, CONFIG)) == [
        "Steps 7 to 8 had 4,000 tokens in their batches.",
        "Skipping left 3,200 of them out of the update (80%).",
        "Replay added 1,000 tokens (25%), with on average 20% of an update's advantage.",
        "Protected 'code': none of its 2 prompts has a measured slip.",
        "Protected 'sums': a slip of 0.250, on 2 of 3 prompts.",
        REPORT,
    ]


def test_a_run_that_is_only_watched_claims_no_skipping_or_replay():
    totals = Totals()
    totals.add(1, 10, {})
    lines = closing_lines(totals, memory_of(0), source_of, CONFIG)
    assert list(lines) == ["Steps 1 to 1 had 10 tokens in their batches.", REPORT]
