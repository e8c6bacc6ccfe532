"""Our keys under `algorithm.`, and their reading into validated settings.

Each key is declared once, as a field of a settings class. Hydra's defaults and `AlgoConfig` follow from them.
"""

from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from retain_grpo.chats import MAX_CHATS
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.settings import BankSettings, MemorySettings, whole_number
from retain_grpo.core.success import SuccessRule
from retain_grpo.core.thinning import THIN_BELOW
from retain_grpo.util.errors import RetainError
from retain_grpo.util.validation import Settings, validated

if TYPE_CHECKING:
    from omegaconf import DictConfig

EMA_GRPO = "ema_grpo"
RETAIN_GRPO = "retain_grpo"
ESTIMATORS = (EMA_GRPO, RETAIN_GRPO)  # those that read the bank
PLUGIN_MODULE = "retain_grpo.training.plugin"
# An OmegaConf resolver that the plugin registers, and that a run's config refers to. A node without the plugin then
# fails at once. The name is a sentence because it is all that the error shows.
PRESENCE_RESOLVER = "ema_grpo_needs_retain_grpo_installed_and_enabled_on_every_node"


@dataclass
class StartSettings:
    """Whether a run has a memory, and what that starts from."""

    prompt_memory: bool | None = None  # None: on if the estimator or another key needs it
    pre_init_memory_bank: bool | None = None  # None: see `Options.pre_inits`
    memory_bank_init_path: str | None = None
    # For responses that another reward kept. The word after `or` is for those that cannot be scored again.
    on_reward_change: Literal["rescore", "rescore_all", "rescore_or_drop", "rescore_or_keep", "drop", "keep"] = (
        "rescore"
    )
    protect_max_chats: int | None = field(default=MAX_CHATS, metadata={"ge": 1})  # None: all of them
    # Passed by the authors' scripts, and ignored with a warning.
    ema_alpha: float | None = None
    mastery_threshold: float | None = None
    # Set by the start-up check, to PRESENCE_RESOLVER.
    retain_plugin_loaded: bool | None = None


@dataclass
class SkipSettings:
    """Whether rows with no advantage leave the actor's work. `auto` does so wherever it can."""

    skip_zero_advantage: bool | Literal["auto"] | None = None  # None: see `skipping_asked`
    # The share of them that stays under a KL loss or an entropy bonus. None: `true` is refused there, and `auto` takes
    # `thinning.AUTO_SHARE`.
    idle_row_share: float | None = field(default=None, metadata={"gt": 0, "le": 1})
    # Under `retain_grpo`, a row with a smaller advantage stays only by chance. 0 keeps all that have one.
    thin_below: float = field(default=THIN_BELOW, metadata={"ge": 0, "allow_inf_nan": False})

    def __post_init__(self) -> None:
        if self.idle_row_share is not None and not self.skip_zero_advantage:
            raise RetainError(
                "algorithm.idle_row_share shapes skipping, which is off. Set algorithm.skip_zero_advantage=true."
            )


def _key_of(name: str) -> str:
    """The key under `algorithm.` that sets a field."""
    return "ema_warmup_steps" if name == "warmup_steps" else name


def _defaults_of(settings: type) -> dict[str, Any]:
    """Each field that a key of ours sets, with its default. The bank's `rollout_n` is verl's own `rollout.n`."""
    return {each.name: each.default for each in fields(settings) if each.name != "rollout_n"}


DEFAULTS: dict[str, Any] = {
    _key_of(name): default
    for settings in (StartSettings, BankSettings, MemorySettings, SuccessRule, SkipSettings)
    for name, default in _defaults_of(settings).items()
}
# Setting one of these keys turns the memory on. Our other keys do not: users share them between a baseline and a
# treatment, so alone they must leave another estimator's run as it is.
KEYS_THAT_IMPLY_MEMORY = tuple(
    key for key in DEFAULTS if key.startswith(("success_", "anchor_", "protect_", "skip_", "idle_"))
)
# Keys of earlier releases, each with its upgrade step. Hydra would let a `+` or a config file add them, to no effect.
REMOVED_KEYS = {
    "rehearsal_weight": "Leave it out. +preset=anchor replays kept responses where they have slipped.",
    "review_failures": "Leave it out. Resting the prompts that always fail did not raise held-out accuracy.",
    "protect_review_share": "To roll an earlier stage's prompts out again, add its file to data.train_files.",
}


def changed_keys(algorithm: "DictConfig") -> list[str]:
    """Our keys whose values are not the defaults."""
    changed = [key for key, default in DEFAULTS.items() if algorithm.get(key, default) != default]
    if algorithm.get("skip_zero_advantage") is False and algorithm.get("adv_estimator") != RETAIN_GRPO:
        changed.remove("skip_zero_advantage")
    return changed


def skipping_asked(algorithm: "DictConfig") -> Any:
    """`skip_zero_advantage`, with its default filled in: `auto` under `retain_grpo`, and otherwise false."""
    default = "auto" if algorithm.get("adv_estimator") == RETAIN_GRPO else False
    asked = algorithm.get("skip_zero_advantage")
    return default if asked is None else asked


def reasons_for_memory(algorithm: "DictConfig") -> list[str]:
    """The settings that need the memory, other than `prompt_memory` itself."""
    reasons = [key for key in changed_keys(algorithm) if key in KEYS_THAT_IMPLY_MEMORY]
    if algorithm.get("adv_estimator") in ESTIMATORS:
        reasons.insert(0, f"adv_estimator={algorithm.adv_estimator}")
    return reasons


def uses_memory(config: "DictConfig | None") -> bool:
    """Whether a run with this config has a memory. False for anything that is not a trainer's config."""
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
    estimator: str

    @classmethod
    def from_config(cls, config: "DictConfig") -> "Options":
        """Read our keys. Raises RetainError for a value that is wrong in itself; `checks` looks at the rest."""
        n = whole_number("actor_rollout_ref.rollout.n", config.actor_rollout_ref.rollout.n, 1)
        success = _read(config, SuccessRule)
        return cls(
            start=_read(config, StartSettings),
            # The bank's weight is undefined for n = 1, where ema_grpo is refused. That of n = 2 is one half.
            bank=_read(config, BankSettings, rollout_n=max(n, 2)),
            memory=_read(config, MemorySettings),
            # As typed: a pre-init journal is found by a digest of the rule, in which 1 and 1.0 differ.
            success=replace(success, success_threshold=config.algorithm.get("success_threshold")),
            skip=_read(config, SkipSettings, skip_zero_advantage=skipping_asked(config.algorithm)),
            estimator=config.algorithm.adv_estimator,
        )

    @property
    def uses_ema(self) -> bool:
        return self.estimator == EMA_GRPO

    @property
    def uses_retain(self) -> bool:
        return self.estimator == RETAIN_GRPO

    @property
    def estimator_reads_bank(self) -> bool:
        return self.estimator in ESTIMATORS

    def empty_bank(self) -> PromptMemoryBank:
        """A bank with the run's settings, whose means follow its estimator's rule."""
        return PromptMemoryBank.from_settings(self.bank, pools_visits=self.uses_retain)

    @property
    def pre_inits(self) -> bool:
        """Whether the training prompts are sampled before step 1.

        That costs an epoch of generation. So by default it is done only for the features that read a prompt's mean at
        its first visit. Review and replay learn all that they need from that visit itself.
        """
        asked = self.start.pre_init_memory_bank
        return (self.uses_ema or self.memory.degradation_gamma > 0) if asked is None else asked

    @property
    def only_watches(self) -> bool:
        """Whether the run trains exactly as it would with no memory."""
        return not (self.estimator_reads_bank or self.memory.schedules_prompts or self.memory.keeps_responses)


def plain_value(config: "DictConfig", key: str, default: Any) -> Any:
    """The value of `algorithm.<key>`, resolved, and with Python's lists in place of OmegaConf's."""
    from omegaconf import OmegaConf

    value = config.algorithm.get(key, default)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _read(config: "DictConfig", settings: type[Settings], **other_fields: Any) -> Settings:
    """One settings class, filled from `algorithm` and validated."""
    values = {}
    for name, default in _defaults_of(settings).items():
        values[name] = plain_value(config, _key_of(name), default)
    return validated(settings, values | other_fields, as_typed=lambda name: f"algorithm.{_key_of(name)}")
