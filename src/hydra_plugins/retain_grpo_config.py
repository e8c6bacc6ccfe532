"""Adds our `algorithm.*` keys to verl's trainer config, so they need no `+` and typos are still rejected.

Hydra imports this in every Hydra program. It does nothing in one that has not imported verl.
"""

import sys
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

_SCHEME = "retain-grpo"
_TRAINER_CONFIGS = ("ppo_trainer", "ppo_megatron_trainer")
_VERLS_ESTIMATOR = "gae"


def _verls_folder() -> Path | None:
    """The folder of verl's own trainer configs, or None in a program that has not imported verl."""
    verl_file = getattr(sys.modules.get("verl"), "__file__", None)
    return None if verl_file is None else Path(verl_file).resolve().parent / "trainer" / "config"


class TrainerConfigSource(FileConfigSource):
    """Serves the trainer configs of a folder with our keys merged in, and nothing else."""

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return False

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") in _TRAINER_CONFIGS and super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        from retain_grpo.training.config.options import DEFAULTS

        result = super().load_config(config_path)
        config: Any = result.config
        if "algorithm" not in config:
            return result
        added = {name: value for name, value in DEFAULTS.items() if name not in config.algorithm}
        target = config.algorithm.get("_target_")
        check = {
            "_target_": "retain_grpo.training.startup.StartupCheck",
            "added_keys": [*added],
            "stock_target": target,
        }
        if target == "verl.trainer.config.AlgoConfig":
            added["_target_"] = "retain_grpo.training.algo_config.RetainAlgoConfig"
        if config.algorithm.get("adv_estimator") == _VERLS_ESTIMATOR and Path(self.path).resolve() == _verls_folder():
            # Hydra lets a preset overwrite the user's config file. So a preset names its estimator under another
            # key, which only verl's default refers to.
            added["adv_estimator"] = f"${{oc.select:preset_estimator,{_VERLS_ESTIMATOR}}}"
        result.config = OmegaConf.merge(config, {"algorithm": added, "hydra": {"callbacks": {"retain_grpo": check}}})
        return result


class TrainerConfigSearchPath(SearchPathPlugin):
    """Puts `TrainerConfigSource` ahead of verl's configs, and adds our config groups: `preset` and `backend`."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        verls_folder = _verls_folder()
        if verls_folder is None:
            return
        import retain_grpo

        # A program's own copy of the trainer config wins over verl's, as it does without us.
        own = [Path(entry.path.removeprefix("file://")) for entry in search_path.get_path() if entry.provider == "main"]
        copies = [folder for folder in own if (folder / "ppo_trainer.yaml").is_file()]
        folder = copies[0] if copies else verls_folder
        search_path.prepend("retain-grpo", f"{_SCHEME}://{folder}")
        for package in ("training", "cpu"):
            search_path.append("retain-grpo", f"file://{Path(retain_grpo.__file__).parent / package / 'conf'}")
