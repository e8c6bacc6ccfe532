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
        "Slip can stay low while a pass rate falls. Only validation on other prompts shows that a source held.",
        REPORT,
    ]


def test_a_run_that_is_only_watched_claims_no_skipping_or_replay():
    totals = Totals()
    totals.add(1, 10, {})
    lines = closing_lines(totals, memory_of(0), source_of, CONFIG)
    assert list(lines) == ["Steps 1 to 1 had 10 tokens in their batches.", REPORT]


def test_the_command_for_a_protected_run_names_the_files_that_give_validation_its_sources(tmp_path):
    train, old, held_out = (tmp_path / f"{name}.parquet" for name in ("train", "old", "held_out"))
    for path in (train, old, held_out):
        path.touch()
    memory = memory_of(0, protect_files=str(old))
    memory.protect([0])
    totals = Totals()
    totals.add(1, 10, {})

    def command(**changes):
        data = {"train_files": str(train), "val_files": [str(held_out), "hdfs://far.parquet"], "prompt_key": "chat"}
        trainer = {"default_local_dir": "/run", "validation_data_dir": str(tmp_path)}
        config = OmegaConf.create({"trainer": trainer, "data": data | {"custom_cls": {"path": None}} | changes})
        return list(closing_lines(totals, memory, source_of, config))[-1]

    assert command().endswith(f"--validation_data_dir {tmp_path} --data {old} {train} {held_out} --prompt_key chat")
    assert "--data" not in command(custom_cls={"path": "mine.py"})
