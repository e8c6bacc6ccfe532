"""Our keys under `algorithm.`, and their reading into validated settings.

Each key is declared once, as a field of a settings class. Hydra's defaults and `AlgoConfig` follow from them.
"""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from retain_grpo.core.settings import BankSettings, MemorySettings, boolean, whole_number
from retain_grpo.core.success import SuccessRule
from retain_grpo.util.errors import RetainError

if TYPE_CHECKING:
    from omegaconf import DictConfig

ESTIMATOR = "ema_grpo"
PLUGIN_MODULE = "retain_grpo.training.plugin"
# A process without the plugin fails to resolve this, and the name is all that its error can show.
PRESENCE_RESOLVER = "ema_grpo_needs_retain_grpo_installed_and_enabled_on_every_node"


@dataclass
class StartSettings:
    """Whether a run has a memory, and what that starts from."""

    prompt_memory: bool | None = None  # None: on if the estimator or another key needs it
    pre_init_memory_bank: bool = True
    memory_bank_init_path: str | None = None
    on_reward_change: str = "rescore"  # what becomes of responses that another reward kept
    # Passed by the authors' scripts, and ignored with a warning.
    ema_alpha: float | None = None
    mastery_threshold: float | None = None
    # Set by the start-up check, to PRESENCE_RESOLVER.
    retain_plugin_loaded: bool | None = None

    def __post_init__(self) -> None:
        boolean("pre_init_memory_bank", self.pre_init_memory_bank)
        if self.on_reward_change not in ("rescore", "drop", "keep"):
            raise RetainError(f"on_reward_change must be rescore, drop or keep, not {self.on_reward_change!r}.")
        if self.prompt_memory is not None:
            boolean("prompt_memory", self.prompt_memory)
        if not isinstance(self.memory_bank_init_path, str | None):
            raise RetainError(f"memory_bank_init_path must be a path, not {self.memory_bank_init_path!r}.")


@dataclass
class SkipSettings:
    """Whether rows with no advantage leave the actor's work. `auto` does so wherever that is exact."""

    skip_zero_advantage: bool | str = False

    def __post_init__(self) -> None:
        if not isinstance(self.skip_zero_advantage, bool) and self.skip_zero_advantage != "auto":
            raise RetainError(f"skip_zero_advantage must be true, false or auto, not {self.skip_zero_advantage!r}.")


def _keys_of(settings: type) -> dict[str, str]:
    """Config key -> field. The bank's `rollout_n` is verl's own `rollout.n`."""
    renamed = {"warmup_steps": "ema_warmup_steps"}
    return {renamed.get(field.name, field.name): field.name for field in fields(settings) if field.name != "rollout_n"}


DEFAULTS: dict[str, Any] = {
    key: getattr(settings, field)
    for settings in (StartSettings, BankSettings, MemorySettings, SuccessRule, SkipSettings)
    for key, field in _keys_of(settings).items()
}
# The other keys are older than `prompt_memory`. Users share them between a baseline and a treatment, so alone they
# must leave another estimator's run as it is.
KEYS_THAT_IMPLY_MEMORY = tuple(key for key in DEFAULTS if key.startswith(("success_", "anchor_", "protect_", "skip_")))
EMA_ONLY_KEYS = ("mastery_filter", "mastery_soft_alpha", "kl_gamma")


def changed_keys(algorithm: "DictConfig") -> list[str]:
    """Our keys whose values are not the defaults."""
    return [key for key, default in DEFAULTS.items() if algorithm.get(key, default) != default]


def reasons_for_memory(algorithm: "DictConfig") -> list[str]:
    """The settings that need the memory, other than `prompt_memory` itself."""
    reasons = [key for key in changed_keys(algorithm) if key in KEYS_THAT_IMPLY_MEMORY]
    return [f"adv_estimator={ESTIMATOR}", *reasons] if algorithm.get("adv_estimator") == ESTIMATOR else reasons


def uses_memory(config: "DictConfig | None") -> bool:
    algorithm = getattr(config, "algorithm", None)
    return algorithm is not None and bool(algorithm.get("prompt_memory") or reasons_for_memory(algorithm))


@dataclass(frozen=True)
class Options:
    """All our settings for one run."""

    start: StartSettings
    bank: BankSettings
    memory: MemorySettings
    success: SuccessRule
    skip: SkipSettings
    uses_ema: bool

    @classmethod
    def from_config(cls, config: "DictConfig") -> "Options":
        """Raises RetainError for a value that is wrong in itself. `checks` looks at the rest of the config."""

        def values(settings: type) -> dict[str, Any]:
            return {field: config.algorithm.get(key, DEFAULTS[key]) for key, field in _keys_of(settings).items()}

        n = whole_number("actor_rollout_ref.rollout.n", config.actor_rollout_ref.rollout.n, 1)
        return cls(
            start=StartSettings(**values(StartSettings)),
            # The bank's weight is undefined for n = 1, where only watching is allowed. That of n = 2 is one half.
            bank=BankSettings(rollout_n=max(n, 2), **values(BankSettings)),
            memory=MemorySettings(**values(MemorySettings)),
            success=SuccessRule(**values(SuccessRule)),
            skip=SkipSettings(**values(SkipSettings)),
            uses_ema=config.algorithm.adv_estimator == ESTIMATOR,
        )

    @property
    def only_watches(self) -> bool:
        """Whether the run trains exactly as it would with no memory."""
        return not (self.uses_ema or self.memory.schedules_prompts or self.memory.keeps_responses)
