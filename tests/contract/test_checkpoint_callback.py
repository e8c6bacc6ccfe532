"""What `trainer.checkpoint_callback_class` is handed is enough to resume from."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock

from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from support.launches import GRPO, numbered


def test_a_checkpoint_that_the_callback_uploads_resumes_with_its_kept_responses(launch, tmp_path):
    settings, uploaded = f"{GRPO} +preset=retain", tmp_path / "bucket" / "global_step_3"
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
