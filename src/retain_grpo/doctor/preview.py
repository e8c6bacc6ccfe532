"""What a main_ppo command would do, worked out from its words alone: no Ray, no model and no GPU."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import verl
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from retain_grpo.core.settings import whole_number
from retain_grpo.doctor.commands import Command
from retain_grpo.doctor.findings import Findings
from retain_grpo.training.config.checks import advice
from retain_grpo.training.config.options import Options, uses_memory
from retain_grpo.training.config.pitfalls import as_the_trainer_gets_it
from retain_grpo.training.config.skipping import Skipping
from retain_grpo.training.config.verl_config import value_of
from retain_grpo.util.errors import RetainError


@dataclass
class Preview(Findings):
    """The findings on a command's settings. Its sections are `command`, and `preset` if it names one."""

    config: DictConfig | None = None  # as the trainer would get it. None if the command cannot be composed
    options: Options | None = None  # None if the start-up check refuses the command
    advice_on_pairs: str | None = None  # one of the dry run's notes
    carries_responses: bool = False  # whether the dry run restored any of prompts that are not in the data


def preview(command: Command) -> Preview:
    """Compose the command's config, and run a launch's own start-up check on it."""
    result = Preview()
    with as_launched(command, result):
        config, preset = _compose(command.arguments)
        _check(result, config, preset)
    return result


@contextmanager
def as_launched(command: Command, findings: Findings) -> Iterator[None]:
    """Set the command's variables, which its config may read, and make any error of Hydra's a finding."""
    with patch.dict(os.environ, command.variables), findings.listening():
        try:
            yield
        except (HydraException, OmegaConfBaseException, argparse.ArgumentError) as error:
            raise RetainError(f"Hydra rejects the command: {' '.join(str(error).splitlines()[:3])}") from None


def _compose(arguments: list[str]) -> tuple[DictConfig, DictConfig | None]:
    """The command's config, and its preset alone."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--config-path", "-cp", default="config")
    parser.add_argument("--config-name", "-cn", default="ppo_trainer")
    parser.add_argument("--config-dir", "-cd", type=Path)
    given, overrides = parser.parse_known_args(arguments)
    search = [f'hydra.searchpath=["file://{given.config_dir.absolute()}"]'] if given.config_dir else []
    folder = Path(verl.__file__).parent / "trainer" / given.config_path  # Hydra starts from the program's folder
    with initialize_config_dir(str(folder), job_name="main_ppo", version_base=None):
        config = compose(given.config_name, [*search, *overrides], return_hydra_config=True)
        preset = config.hydra.runtime.choices.get("preset")
        return config, compose(overrides=[*search, f"+preset={preset}"]) if preset else None


def _check(result: Preview, config: DictConfig, preset: DictConfig | None) -> None:
    if "retain_grpo" not in config.hydra.callbacks:
        raise RetainError("This config does not build on verl's ppo_trainer, so it has none of our keys.")
    with result.listening():
        instantiate(config.hydra.callbacks.retain_grpo).check(config)
        whole_number("data.train_batch_size", config.data.train_batch_size, 1)  # the forecast divides by it
        result.options = Options.from_config(config)
    features = result.sections["command"] = {
        "trainer": f"V1 {config.trainer.v1.trainer_mode}" if config.trainer.get("use_v1") else "RayPPOTrainer",
        "estimator": str(config.algorithm.adv_estimator),
        "memory": "on" if uses_memory(config) else "off",
    }
    if preset is not None:
        result.sections["preset"] = _values_of_preset(preset, config)
    config = as_the_trainer_gets_it(config)
    if uses_memory(config) and result.options is not None:
        features |= _features(result.options, Skipping.decide(config, result.options))
        result.warnings += advice(config, result.options)
    result.config = config


def _values_of_preset(preset: DictConfig, config: DictConfig) -> dict[str, Any]:
    """Each of our keys that the preset sets, with the value that the run would have."""
    values = {}
    for name, offered in OmegaConf.to_container(preset).get("algorithm", {}).items():  # type: ignore[union-attr]
        used = value_of(config, f"algorithm.{name}")
        values[f"algorithm.{name}"] = offered if used == offered else f"{used}, in place of the preset's {offered}"
    return values


def _features(options: Options, skipping: Skipping) -> dict[str, str]:
    """Whether each feature would be on, and why skipping is off if it was asked for."""
    memory = options.memory
    switches = {
        "pre-init": options.pre_inits,
        "degradation sampler": memory.degradation_gamma,
        "review": memory.review_max_interval,
        "rescue": memory.rescue,
        "anchors": memory.anchor_strength,
        "protected prompts": memory.protect_files,
        "protected transcripts": memory.protect_transcripts,
        "skipping": skipping.in_update,
    }
    features = {name: "on" if value else "off" for name, value in switches.items()}
    if skipping.why_off:
        features["skipping"] = f"off, since {skipping.why_off}"
    if skipping.thin_below:
        features["thinning"] = f"below an advantage of {skipping.thin_below:g}"
    if skipping.idle_share:
        features["idle rows kept"] = f"{skipping.idle_share:g}"
    return features
