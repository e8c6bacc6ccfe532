"""Which prompts a launch samples before step 1."""

from support.launches import OLD, numbered
from support.scripted import write_rows


def test_protecting_a_stage_under_grpo_samples_that_stage_alone(launch, tmp_path):
    protect = f"algorithm.adv_estimator=grpo algorithm.protect_files={write_rows(tmp_path / 'old.parquet', OLD)}"
    run = launch(numbered(4), overrides=protect).begin()
    assert [each["data_source"] for each in run.pre_initialised] == ["old"] * len(OLD)
