"""Reads verl's config, whose keys differ between releases."""

from typing import Any

from omegaconf import DictConfig, OmegaConf


def value_of(config: DictConfig, key: str) -> Any:
    """The value at a dotted key. None for a key that this verl release lacks."""
    return OmegaConf.select(config, key, default=None)
