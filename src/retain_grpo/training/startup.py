"""The start-up check: a Hydra callback that judges a command in the launching process, before Ray starts.

`doctor` runs it too. verl alone would report late or not at all: it logs a plugin's load error at debug level, and
first looks at the estimator's name after a whole rollout.
"""

import os
import sys
from importlib import import_module, metadata
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, open_dict

from retain_grpo.training.config import pitfalls
from retain_grpo.training.config.options import (
    PLUGIN_MODULE,
    PRESENCE_RESOLVER,
    REMOVED_KEYS,
    changed_keys,
    uses_memory,
)
from retain_grpo.training.config.verl_config import value_of
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger


class StartupCheck(Callback):
    """Completes a composed config, warns of what is doubtful in it, and stops a run that must not start.

    `added_keys` are those that we put under `algorithm`, and `stock_target` is the `_target_` that verl gave it.
    """

    def __init__(self, added_keys: list[str], stock_target: str | None) -> None:
        self._added_keys = list(added_keys)
        self._stock_target = stock_target

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        try:
            self.check(config)
        except RetainError as error:
            raise SystemExit(f"retain-grpo: {error}") from None  # Hydra would turn an Exception into a warning

    def check(self, config: DictConfig) -> None:
        """Complete `config` in place, and raise RetainError if the run must not start."""
        _check_backend(config)
        config.algorithm.adv_estimator = config.algorithm.adv_estimator  # in place of the reference to a preset's
        _check_pitfalls(config)
        if uses_memory(config):
            _check_memory(config)
            config.algorithm.retain_plugin_loaded = f"${{{PRESENCE_RESOLVER}:}}"
        else:
            self._withdraw_keys(config.algorithm)

    def _withdraw_keys(self, algorithm: DictConfig) -> None:
        """Hand a run with no memory the config that verl alone would have made."""
        changed = [key for key in changed_keys(algorithm) if key in self._added_keys and key != "prompt_memory"]
        if changed:
            logger.warning(
                "algorithm.%s will do nothing, since the memory is off. To use them under this estimator, set "
                "algorithm.prompt_memory=true.",
                ", algorithm.".join(changed),
            )
        with open_dict(algorithm):
            for key in set(self._added_keys) - set(changed):
                algorithm.pop(key, None)
            if self._stock_target and not changed:
                algorithm._target_ = self._stock_target


def _check_backend(config: DictConfig) -> None:
    """Refuse the CPU back end where it cannot work."""
    engine = value_of(config, "actor_rollout_ref.rollout.name")
    on_cpu = engine == "cpu" or config.trainer.device == "cpu"
    if on_cpu and os.environ.get("VERL_PLATFORM", "").strip().lower() != "cpu":
        raise RetainError("+backend=cpu needs the environment variable VERL_PLATFORM=cpu.")
    if on_cpu and engine == "vllm" and not any("cpu" in each.version for each in metadata.distributions(name="vllm")):
        raise RetainError(
            "On a CPU, rollout.name=vllm needs a CPU build of vLLM (docs/cpu-back-end.md). Install one, or set "
            "actor_rollout_ref.rollout.name=cpu."
        )


def _check_pitfalls(config: DictConfig) -> None:
    """Report removed keys, and what would go wrong in verl itself. A run with no memory is told, but never stopped."""
    trainer_config = pitfalls.as_the_trainer_gets_it(config)
    for message in pitfalls.verl_warnings(trainer_config):
        logger.warning(message)
    faults = [f"algorithm.{key} was removed. {step}" for key, step in REMOVED_KEYS.items() if key in config.algorithm]
    if fault := pitfalls.unknown_reward_manager(trainer_config):
        faults.append(fault)
    if faults and uses_memory(config):
        raise RetainError("\n".join(faults))
    for fault in faults:
        logger.error(fault)


def _check_memory(config: DictConfig) -> None:
    """Refuse a run whose memory would be wrong, or would be absent because verl did not load the plugin."""
    from retain_grpo.training.config.checks import checked_options

    if config.hydra.job.name == "main_ppo_sync":
        raise RetainError("The memory does not support verl 0.8.0's main_ppo_sync. Run verl.trainer.main_ppo.")
    checked_options(config, v1=config.trainer.get("use_v1", False))
    if PLUGIN_MODULE not in sys.modules:
        try:
            import_module(PLUGIN_MODULE)
        except Exception as error:
            raise RetainError(f"The plugin failed to load ({error!r}). Reinstall retain-grpo.") from None
        raise RetainError(
            "verl did not load the plugin, so the run would have no memory. From verl 0.9 on, unset "
            "VERL_USE_EXTERNAL_PLUGINS or add retain_grpo to it. On an older verl, copy the overlay in: "
            "cp -r verl/verl/* /path/to/verl/verl/"
        )
