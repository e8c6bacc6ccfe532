"""Mistakes in a command that make verl itself fail or go wrong, whether or not the run has a memory."""

import copy
import os
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from omegaconf import DictConfig

from retain_grpo.training.config.verl_config import value_of

_LEGACY_SECTIONS = ("custom_reward_function", "reward_model", "sandbox_fusion")
# The other legacy keys have the same name under `reward.`.
_RENAMED = {
    "reward_model.reward_manager": "reward_manager.name",
    "reward_model.reward_loop_source": "reward_manager.source",
    "reward_model.reward_loop_module_path": "reward_manager.module.path",
    "reward_model.reward_loop_class_name": "reward_manager.name",
    "reward_model.reward_kwargs": "reward_kwargs",
    "reward_model.num_workers": "num_workers",
    "reward_model.model.path": "reward_model.model_path",
}
# Either has verl's workers import a module of the user's, which may register a reward manager.
_IMPORTS_IN_WORKERS = (
    "actor_rollout_ref.model.external_lib",
    "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES",
)


def as_the_trainer_gets_it(config: DictConfig) -> DictConfig:
    """A copy of a config that Hydra composed, with the legacy reward keys moved if its program will move them.

    `main_ppo` does so up to verl 0.8.0, and so do some recipes. From 0.9.0 on it ignores them.
    """
    program = import_module("verl.trainer.main_ppo" if _runs_main_ppo(config) else "__main__")
    migrate = getattr(program, "migrate_legacy_reward_impl", lambda same: same)
    return migrate(copy.deepcopy(config))


def verl_warnings(config: DictConfig) -> Iterator[str]:
    """One message for each thing that verl will ignore or probably fail on. `config` is as the trainer gets it."""
    ignored = []
    for key in _legacy_keys(config):
        successor = _successor_of(key)
        if value_of(config, key) not in (None, value_of(config, successor)):
            ignored.append(f"{successor} in place of {key}")
    if ignored:
        yield f"This verl ignores the top-level reward keys. Set {', '.join(ignored)}."

    attention = "actor_rollout_ref.model.override_config.attn_implementation"
    on_cuda = config.trainer.device == "cuda" and find_spec("torch_npu") is None  # main_ppo turns to an NPU by itself
    wants_flash = value_of(config, attention) in (None, "flash_attention_2")
    on_fsdp = config.actor_rollout_ref.actor.strategy in ("fsdp", "fsdp2")
    if on_cuda and on_fsdp and wants_flash and find_spec("flash_attn") is None:
        yield (
            "The actor would use flash-attn, which is not installed here. Install it, or add "
            f"+{attention}=sdpa actor_rollout_ref.model.use_remove_padding=false."
        )

    if os.environ.get("ROCR_VISIBLE_DEVICES") and os.environ.get("CUDA_VISIBLE_DEVICES"):
        yield (
            "verl's workers refuse to start with both ROCR_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES, which Slurm may "
            "set. Unset ROCR_VISIBLE_DEVICES before Ray starts, on every node."
        )


def unknown_reward_manager(config: DictConfig) -> str | None:
    """The message for a reward manager that verl will not find, or None. verl looks it up after the model has loaded.

    A reward function's file may register a manager, so that file is imported before a name is called unknown.
    """
    manager = config.reward.reward_manager
    may_add_one = not _runs_main_ppo(config) or any(value_of(config, key) for key in _IMPORTS_IN_WORKERS)
    if manager.name == "naive" or manager.source != "register" or may_add_one:
        return None

    from verl.experimental.reward_loop.reward_manager.registry import REWARD_MANAGER
    from verl.trainer.ppo.reward import get_custom_reward_fn

    if manager.name not in REWARD_MANAGER:
        try:
            get_custom_reward_fn(config)
        except Exception:  # the user's code, which may load only on the workers' nodes
            return None
    if manager.name in REWARD_MANAGER:
        return None
    return (
        f"This verl has no reward manager {manager.name!r}. Set reward.reward_manager.name to one of "
        f"{', '.join(sorted(REWARD_MANAGER))}. These call a reward function with one response at a time."
    )


def _runs_main_ppo(config: DictConfig) -> bool:
    return config.hydra.job.name == "main_ppo"


def _legacy_keys(config: DictConfig) -> Iterator[str]:
    """The dotted name of each value in the legacy sections."""
    waiting = list(_LEGACY_SECTIONS)
    while waiting:
        key = waiting.pop(0)
        section = value_of(config, key)
        if isinstance(section, DictConfig) and key not in _RENAMED:
            waiting += [f"{key}.{name!s}" for name in section]
        else:
            yield key


def _successor_of(legacy_key: str) -> str:
    return f"reward.{_RENAMED.get(legacy_key, legacy_key)}"
