"""A run's history is on the disk after each step, with no checkpoint."""

import pandas as pd

from support.launches import N, numbered


def test_a_run_that_never_saves_can_be_reported_on_at_every_step(launch, tmp_path, report):
    rows = numbered(4)
    run = launch(rows, overrides="algorithm.pre_init_memory_bank=true trainer.save_freq=-1").begin()
    assert pd.read_parquet(tmp_path / "run" / "prompt_history").step.tolist() == [0] * 4
    for step in (1, 2):
        run.observe(rows[:2], [1.0] * 2 * N)
        assert pd.read_parquet(tmp_path / "run" / "prompt_history").step.tolist()[-2:] == [step] * 2
    (figures,) = report(tmp_path / "run")
    assert (figures["prompts"], figures["notes"]) == (4, [])
