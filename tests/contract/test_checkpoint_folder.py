"""A run's folder as verl and the file system treat it: an upload of a checkpoint, and a mount that lacks rename."""

import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from retain_grpo import RetainError
from support.launches import GRPO, REPLAY, numbered


def test_a_checkpoint_that_the_callback_uploads_resumes_with_its_kept_responses(launch, tmp_path):
    settings, uploaded = f"{GRPO} {REPLAY}", tmp_path / "bucket" / "global_step_3"
    first = launch(numbered(4), overrides=settings).begin()
    first.train(2)
    trainer = SimpleNamespace(
        config=first.config,
        global_steps=3,
        trainer_mode="sync",
        use_critic=False,
        actor_rollout_wg=Mock(),
        train_dataloader=Mock(state_dict=dict),
        checkpoint_callback=Mock(on_save=lambda checkpoint_dir, **_: shutil.copytree(checkpoint_dir, uploaded)),
    )
    first.run.save(3, lambda: PPOTrainer._save_checkpoint(trainer))

    resume = f"trainer.resume_mode=resume_path trainer.resume_from_path={uploaded}"
    second = launch(numbered(4), overrides=f"{settings} {resume}", name="elsewhere").begin(3)
    kept = second.run.memory.kept
    assert list(kept) == list(first.run.memory.kept) and len(kept) == 3  # one of the four is never solved
    assert all(kept[key].response_ids.tolist() == [5, 1] for key in kept)


def test_a_folder_with_no_rename_stops_the_run_before_the_model_loads(launch, tmp_path, monkeypatch):
    replace = os.replace

    def as_on_a_mount_of_s3(source, target):
        if Path(target).is_relative_to(tmp_path / "bucket"):
            raise OSError(errno.ENOSYS, "Function not implemented")
        replace(source, target)

    (tmp_path / "bucket").mkdir()
    monkeypatch.setattr(os, "replace", as_on_a_mount_of_s3)
    with pytest.raises(RetainError, match="bucket/run: we cannot rename a file"):
        launch(numbered(4), name="bucket/run")
