"""The driver of the benchmarks that go through main_ppo itself, on the CPU back end (Linux)."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from benchmarks.common.recipe import Recipe
from benchmarks.common.stamps import CHECKOUT
from benchmarks.tasks.one_shot import SMOL
from retain_grpo.cpu.launch import QuickLauncher
from retain_grpo.demo.command import REWARD, spell
from retain_grpo.demo.tiny_model import PASS_THROUGH_TEMPLATE
from retain_grpo.util.errors import RetainError

StepMetrics = list[dict[str, Any]]  # what verl logged at each step


@dataclass(frozen=True)
class Job:
    """What a run trains, on which prompts, and for how long. `reward` is the path of its reward function."""

    model: Path
    prompts: Path
    recipe: Recipe
    seed: int = 0
    reward: str = REWARD

    def overrides(self) -> list[str]:
        recipe = self.recipe
        return [
            "+backend=cpu",
            f"actor_rollout_ref.model.path={spell(self.model)}",
            f"data.train_files={spell(self.prompts)}",
            "data.val_files=${data.train_files}",
            f"reward.custom_reward_function.path={self.reward}",
            f"data.train_batch_size={recipe.batch_prompts}",
            f"data.max_response_length={recipe.response_limit}",
            f"data.seed={self.seed}",
            f"actor_rollout_ref.actor.ppo_mini_batch_size={recipe.batch_prompts}",
            f"actor_rollout_ref.actor.optim.lr={recipe.lr}",
            "actor_rollout_ref.actor.use_dynamic_bsz=true",
            f"actor_rollout_ref.rollout.n={recipe.n}",
            f"actor_rollout_ref.rollout.seed={self.seed}",
            "trainer.val_before_train=false",
            "trainer.total_epochs=1000",
            f"trainer.total_training_steps={recipe.steps}",
        ]


@dataclass(frozen=True)
class MainPpo:
    """Launches runs one after another. Their files go under `scratch`, which is removed at the end."""

    launcher: QuickLauncher
    scratch: Path

    @classmethod
    @contextmanager
    def started(cls) -> Iterator["MainPpo"]:
        disable_progress_bar()
        # Ray's workers import reward functions from this checkout.
        python_path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
        environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": python_path}
        with TemporaryDirectory() as scratch, QuickLauncher.started(**environment) as launcher:
            yield cls(launcher, Path(scratch))

    def run(self, job: Job, overrides: Sequence[str], name: str = "run") -> StepMetrics:
        """Run the job with these further overrides, in a folder `name` that is emptied first."""
        folder = self.scratch / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        log = folder / "verl.log"
        metrics = folder / "metrics.jsonl"
        print(f"Training for {job.recipe.steps} steps. Log: {log}", file=sys.stderr)
        command = [*job.overrides(), *overrides, f"trainer.default_local_dir={spell(folder)}", "trainer.logger=[file]"]
        with self.launcher.main_ppo(command, log, VERL_FILE_LOGGER_PATH=str(metrics)) as process:
            if process.wait():
                raise RetainError(f"main_ppo failed. Its log ends:\n{log.read_text()[-4000:]}")
        return [json.loads(line)["data"] for line in metrics.read_text().splitlines()]

    def train(self, job: Job, overrides: Sequence[str], name: str = "run") -> Path:
        """Likewise, but returns the folder of the trained model."""
        steps = job.recipe.steps
        saving = [f"trainer.save_freq={steps}", "actor_rollout_ref.actor.checkpoint.save_contents=[hf_model]"]
        self.run(job, [*overrides, *saving], name)
        trained = self.scratch / name / f"global_step_{steps}" / "actor" / "huggingface"
        shutil.copy(job.model / "generation_config.json", trained)  # so that responses go on ending where they did
        return trained

    def line_ending_smol(self) -> Path:
        """A copy of SmolLM2 for one-shot prompts: it reads them as they are, and a line break ends its response."""
        from huggingface_hub import snapshot_download

        folder = self.scratch / "smol"
        downloaded = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        shutil.copytree(downloaded, folder, dirs_exist_ok=True)
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, chat_template=PASS_THROUGH_TEMPLATE)
        tokenizer.save_pretrained(folder)
        ends = [tokenizer.eos_token_id, *tokenizer.encode("\n"), *tokenizer.encode("\n\n")]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        return folder
