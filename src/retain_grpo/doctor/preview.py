"""What a main_ppo command would do, worked out from its words alone: no Ray, no model and no GPU."""

import argparse
import io
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import verl
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from retain_grpo.training.config.checks import advice
from retain_grpo.training.config.options import Options, uses_memory
from retain_grpo.training.config.skipping import Skipping
from retain_grpo.util.errors import RetainError

_MAIN_PPO = re.compile(r"(.*/)?verl[./]trainer[./]main_ppo(\.py)?")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=.*", re.DOTALL)


@dataclass
class Preview:
    config: DictConfig | None = None  # None if Hydra rejects the command
    features: dict[str, str] = field(default_factory=dict)  # what is on, and why something that was asked for is off
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


def preview(command: Sequence[str]) -> Preview:
    """`command` is the words that start training, or one string of them all. Nothing in it is run."""
    words = _split(command[0]) if len(command) == 1 else list(command)
    start = next((place for place, word in enumerate(words) if _MAIN_PPO.fullmatch(word)), None)
    if start is None:
        raise RetainError(
            "The command does not name verl.trainer.main_ppo. For a script, give the command that it runs: "
            "`bash -x SCRIPT` shows it."
        )
    variables = dict(word.split("=", 1) for word in words[:start] if _VARIABLE.fullmatch(word))
    result = Preview()
    with patch.dict(os.environ, variables):
        try:
            result.config = _compose(words[start + 1 :])
            _check(result, result.config)
        except (HydraException, OmegaConfBaseException) as error:
            result.config = None
            result.refusals.append(f"Hydra rejects the command: {' '.join(str(error).splitlines()[:3])}")
    return result


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line.replace("\\\n", ""))
    except ValueError as error:
        raise RetainError(f"Cannot split the command into words: {error}.") from None


def _compose(arguments: list[str]) -> DictConfig:
    parser = argparse.ArgumentParser(prog="verl.trainer.main_ppo")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config-path", "-cp", default="config")
    parser.add_argument("--config-name", "-cn", default="ppo_trainer")
    parser.add_argument("--config-dir", "-cd", type=Path)
    given = parser.parse_intermixed_args(arguments)
    search = [f'hydra.searchpath=["file://{given.config_dir.absolute()}"]'] if given.config_dir else []
    folder = Path(verl.__file__).parent / "trainer" / given.config_path  # Hydra starts from the program's folder
    with initialize_config_dir(str(folder), job_name="main_ppo", version_base=None):
        return compose(given.config_name, [*search, *given.overrides], return_hydra_config=True)


def _check(result: Preview, config: DictConfig) -> None:
    """Run the start-up check itself, so that the two cannot disagree."""
    if "retain_grpo" not in config.hydra.callbacks:
        result.refusals.append("This config does not build on verl's ppo_trainer, so it has none of our keys.")
        return
    with redirect_stderr(io.StringIO()) as said:
        try:
            instantiate(config.hydra.callbacks.retain_grpo).check(config)
        except RetainError as error:
            result.refusals += str(error).splitlines()
    ours = (line for line in said.getvalue().splitlines() if line.startswith("retain-grpo: "))
    result.warnings += [*(line.removeprefix("retain-grpo: ") for line in ours), *_attention_warnings(config)]
    result.features = {
        "trainer": f"V1 {config.trainer.v1.trainer_mode}" if config.trainer.get("use_v1") else "RayPPOTrainer",
        "estimator": str(config.algorithm.adv_estimator),
        "memory": "on" if uses_memory(config) else "off",
    }
    if uses_memory(config) and not result.refusals:
        options = Options.from_config(config)
        result.features |= _features(options, Skipping.decide(config, options))
        result.warnings += advice(config, options)


def _features(options: Options, skipping: Skipping) -> dict[str, str]:
    memory = options.memory
    switches = {
        "pre-init": options.start.pre_init_memory_bank,
        "degradation sampler": memory.degradation_gamma,
        "review": memory.review_max_interval,
        "rescue": memory.rescue,
        "rehearsal": memory.rehearsal_weight,
        "anchors": memory.anchor_strength,
        "protected prompts": memory.protect_files,
        "skipping": skipping.in_update,
    }
    features = {name: "on" if value else "off" for name, value in switches.items()}
    return features | {"skipping": f"off, since {skipping.why_off}"} if skipping.why_off else features


def _attention_warnings(config: DictConfig) -> Iterator[str]:
    key = "actor_rollout_ref.model.override_config.attn_implementation"
    on_fsdp = config.actor_rollout_ref.actor.strategy in ("fsdp", "fsdp2") and config.trainer.device == "cuda"
    wants_flash = OmegaConf.select(config, key, default="flash_attention_2") == "flash_attention_2"
    if on_fsdp and wants_flash and find_spec("flash_attn") is None:
        yield (
            "The actor would use flash-attn, which is not installed here. Install it, or add "
            f"+{key}=sdpa actor_rollout_ref.model.use_remove_padding=false."
        )
