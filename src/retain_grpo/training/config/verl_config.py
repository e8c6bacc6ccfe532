"""Reads verl's config, whose keys differ between releases."""

from typing import Any

from omegaconf import DictConfig, OmegaConf


def value_of(config: DictConfig, key: str) -> Any:
    """The value at a dotted key. None for a key that this verl release lacks."""
    return OmegaConf.select(config, key, default=None)


def actor_dtype(config: DictConfig) -> str:
    """The type that the actor's forward passes compute in: `bfloat16`, `float16` or `float32`."""
    from verl.utils.torch_dtypes import PrecisionType

    actor = config.actor_rollout_ref.actor
    # FSDP's engine does not read its own `dtype`. Those with neither key compute in bfloat16.
    key = "fsdp_config.mixed_precision.param_dtype" if actor.strategy in ("fsdp", "fsdp2") else "megatron.dtype"
    return str(PrecisionType.to_dtype(value_of(actor, key) or "bf16")).removeprefix("torch.")
