"""The method's settings, as plain dataclasses. docs/configuration.md says what each one means.

`BankSettings` checks its own values, since `PromptMemoryBank` is public and needs numpy alone. `MemorySettings` only
declares its bounds, and `util.validation` holds a user's values to them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from retain_grpo.util.errors import RetainError

MASTERY_FILTERS = ("zero", "group_mean", "disabled")
PROTECTING_WEIGHT = 1.6
OWN_ROW_SHARE = 0.25
_LARGEST = 2**31


def whole_number(name: str, value: Any, minimum: int) -> int:
    """`value` as an int of at least `minimum`. Anything else raises a RetainError that calls it `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) < _LARGEST:
        raise RetainError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def non_negative(name: str, value: Any) -> float:
    """`value` as a finite float of at least 0. Anything else raises a RetainError that calls it `name`."""
    if not _is_number(value) or value < 0:
        raise RetainError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def parse_reward_range(value: Any) -> tuple[float, float] | None:
    """The rewards of a wrong and of a right answer, from any pair of numbers. None stays None."""
    if value is None:
        return None
    bounds = list(value) if isinstance(value, Iterable) else []
    if len(bounds) != 2 or not all(map(_is_number, bounds)) or bounds[0] >= bounds[1]:
        raise RetainError(f"reward_range must be [lo, hi] with finite lo < hi, not {value!r}.")
    return float(bounds[0]), float(bounds[1])


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and abs(value) < 1e300  # false for NaN too


@dataclass
class BankSettings:
    """How rewards become means, and means become advantages."""

    rollout_n: int = 8
    warmup_steps: int = 1
    kl_gamma: float = 0.0
    mastery_soft_alpha: float = 0.0
    mastery_filter: str = "zero"
    reward_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        self.rollout_n = whole_number("rollout_n (actor_rollout_ref.rollout.n)", self.rollout_n, 2)
        self.warmup_steps = whole_number("warmup_steps (ema_warmup_steps)", self.warmup_steps, 0)
        self.kl_gamma = non_negative("kl_gamma", self.kl_gamma)
        self.mastery_soft_alpha = non_negative("mastery_soft_alpha", self.mastery_soft_alpha)
        self.reward_range = parse_reward_range(self.reward_range)
        if self.mastery_filter not in MASTERY_FILTERS:
            raise RetainError(
                f"mastery_filter must be one of {', '.join(MASTERY_FILTERS)}, not {self.mastery_filter!r}."
            )


def _as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def _zero_or_more(default: float | None) -> Any:
    """A field for a finite number of at least 0. The bounds have the names that pydantic reads."""
    return field(default=default, metadata={"ge": 0, "allow_inf_nan": False})


@dataclass
class MemorySettings:
    """What the memory does besides observing. Each field is a key under `algorithm.`, and all are off by default."""

    degradation_gamma: float = _zero_or_more(0.0)
    review_max_interval: int = field(default=0, metadata={"ge": 0, "lt": _LARGEST})
    rescue: bool = False
    rescue_weight: float = _zero_or_more(1.0)
    rescue_max_uses: int | None = field(default=1, metadata={"ge": 1, "lt": _LARGEST})  # None: no limit
    keep_max_luck: float | None = field(default=None, metadata={"gt": 0, "lt": 1})  # None: any success is kept
    keep_key: str | None = field(default=None, metadata={"min_length": 1})
    kept_responses_max_mb: float | None = _zero_or_more(None)  # None: no bound
    anchor_weight: float | None = _zero_or_more(None)  # None: see `anchor_strength`
    anchor_floor: float = _zero_or_more(0.0)
    anchor_fall_gamma: float = _zero_or_more(0.0)
    anchor_row_share: float | None = _zero_or_more(None)  # None: see `own_row_share`
    anchor_token_share: float = _zero_or_more(1.0)
    protect_files: str | list[str] | None = None
    protect_transcripts: str | list[str] | None = None
    protect_row_share: float = field(default=0.0625, metadata={"gt": 0, "allow_inf_nan": False})

    def __post_init__(self) -> None:
        """Refuse settings that contradict each other."""
        self._check_replay()
        self._check_anchors()

    @property
    def protected_paths(self) -> list[str]:
        """`protect_files` as a list."""
        return _as_list(self.protect_files)

    @property
    def transcript_paths(self) -> list[str]:
        """`protect_transcripts` as a list."""
        return _as_list(self.protect_transcripts)

    @property
    def protects(self) -> bool:
        """Whether any file is named to be protected."""
        return bool(self.protect_files or self.protect_transcripts)

    @property
    def anchor_strength(self) -> float:
        """The weight of every anchor, or 0 with anchors off. `anchor_weight` turns them on, and so does protection."""
        if self.anchor_weight is None:
            return PROTECTING_WEIGHT if self.protects else 0.0
        return self.anchor_weight

    @property
    def own_row_share(self) -> float:
        """The share of a step's rows that anchor the run's own successes. Beside protection, only its key sets it."""
        if not self.anchor_strength:
            return 0.0
        if self.anchor_row_share is not None:
            return self.anchor_row_share
        return 0.0 if self.protects else OWN_ROW_SHARE

    @property
    def schedules_prompts(self) -> bool:
        """Whether the memory chooses each batch's prompts, in place of verl's sampler."""
        return self.degradation_gamma > 0 or self.review_max_interval > 0

    @property
    def keeps_responses(self) -> bool:
        """Whether successful responses are kept, for rescue or anchors to replay."""
        return self.rescue or self.anchor_strength > 0

    def _check_replay(self) -> None:
        if self.rescue and not self.rescue_weight:
            raise RetainError("With a rescue_weight of 0, rescue would teach nothing. Raise it, or set rescue=false.")
        if self.keeps_responses and self.kept_responses_max_mb == 0:
            raise RetainError("Rescue and anchors need kept_responses_max_mb above 0, or null.")

    def _check_anchors(self) -> None:
        for name, paths in (("protect_files", self.protected_paths), ("protect_transcripts", self.transcript_paths)):
            if "" in paths:
                raise RetainError(f"{name} has an empty path. Name a file, or set it to null.")
            if paths and not self.anchor_strength:
                raise RetainError(f"{name} are protected by anchors, so anchor_weight must not be 0.")
        if self.anchor_floor and self.protect_transcripts and not (self.protect_files or self.own_row_share):
            raise RetainError("Transcripts are anchored with no floor, so anchor_floor would do nothing. Leave it out.")
        if self.anchor_strength and not (self.anchor_token_share and (self.own_row_share or self.protects)):
            raise RetainError("Anchors need anchor_row_share and anchor_token_share above 0. Or set anchor_weight=0.")
        if self.anchor_fall_gamma and self.protects and not self.own_row_share:
            raise RetainError("anchor_fall_gamma weights the draw of the run's own prompts. Set anchor_row_share too.")
        unasked = self.anchor_weight is None and not self.protects
        shapes = ("anchor_floor", "anchor_fall_gamma", "anchor_row_share", "anchor_token_share", "protect_row_share")
        for name in shapes:
            if unasked and getattr(self, name) != getattr(MemorySettings, name):
                raise RetainError(f"{name} shapes anchors, which are off. Set anchor_weight, or use +preset=anchor.")
