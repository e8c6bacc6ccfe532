"""The `_target_` of `algorithm`, for code that instantiates it: verl's own class would reject our keys."""

from dataclasses import field, make_dataclass
from typing import Any

from verl.trainer.config import AlgoConfig

from retain_grpo.training.config.options import DEFAULTS

RetainAlgoConfig = make_dataclass(
    "RetainAlgoConfig", [(key, Any, field(default=value)) for key, value in DEFAULTS.items()], bases=(AlgoConfig,)
)
RetainAlgoConfig.__module__ = __name__  # so that it pickles
