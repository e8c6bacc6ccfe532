"""Our settings as a checkpoint records them, and the line that says which of them a resume has changed."""

import json
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from retain_grpo.store.state_file import State
from retain_grpo.training.config.options import DEFAULTS, REMOVED_KEYS, plain_value, skipping_asked
from retain_grpo.util.log import logger


def settings_of(config: DictConfig) -> dict[str, Any]:
    """The estimator and our keys under `algorithm.`, as JSON values."""
    values = {key: plain_value(config, key, default) for key, default in DEFAULTS.items()}
    values["skip_zero_advantage"] = skipping_asked(config.algorithm)
    del values["retain_plugin_loaded"]
    return {"adv_estimator": config.algorithm.adv_estimator, **values}


def log_changed_settings(config: DictConfig, state: State, folder: Path) -> None:
    """Name, in one line, the settings that differ from those of the checkpoint in `folder`, with both values."""
    earlier = state.settings or {}  # versions before 4 record none
    changed = []
    for key, value in settings_of(config).items():
        if key in earlier and earlier[key] != value:
            changed.append(f"algorithm.{key} was {_as_typed(earlier[key])} and is now {_as_typed(value)}")
    for key in REMOVED_KEYS:
        if earlier.get(key):
            changed.append(f"algorithm.{key} was {_as_typed(earlier[key])} and has been removed")
    if changed:
        logger.warning("The settings differ from those of %s: %s.", folder, "; ".join(changed))


def _as_typed(value: Any) -> str:
    """A value as a command line spells it, so that it can be pasted to get the old setting back."""
    return value if isinstance(value, str) else json.dumps(value)
