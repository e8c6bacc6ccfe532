"""Which responses count as right. This is apart from the reward, which may be shaped."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from retain_grpo.core.rewards import REWARD_TOLERANCE

# All that verl's reward managers record when a reward function returns a bare number. `acc` then repeats that number.
_RECORDED_FOR_A_BARE_SCORE = {"acc", "overlong", "overlong_reward"}


@dataclass(frozen=True)
class SuccessRule:
    """The reward function's own verdict if it gives one, else a threshold on the reward.

    A `success_key` of None ignores verdicts. A `success_threshold` of None is the top of the reward range.
    """

    success_key: str | None = field(default="acc", metadata={"min_length": 1})
    success_threshold: float | None = field(default=None, metadata={"allow_inf_nan": False})

    def verdict(self, returned: Mapping[str, Any]) -> bool | None:
        """What the reward function said under `success_key`: true, or 1 or more, is right. None if it said nothing."""
        return None if self._is_bare_score(returned) else verdict_under(self.success_key, returned)

    def is_success(self, reward: float, returned: Mapping[str, Any], full_reward: float) -> bool:
        """Judge one response.

        `returned` is the dict that the reward function returned, or verl's `reward_extra_info`; it may be empty.
        `full_reward` is the top of the reward range. A response whose reward is NaN or infinite never succeeds.
        """
        if not math.isfinite(reward):
            return False
        verdict = self.verdict(returned)
        if verdict is not None:
            return verdict
        if self._is_bare_score(returned):
            # The function's own score, from before a reward manager took a length penalty off it.
            own_score = _as_number(returned["acc"])
            reward = reward if own_score is None else own_score
        threshold = full_reward if self.success_threshold is None else self.success_threshold
        # Rewards pass through float32 in verl, whose rounding grows with their size.
        return reward >= threshold - REWARD_TOLERANCE * max(1.0, abs(threshold))

    def _is_bare_score(self, returned: Mapping[str, Any]) -> bool:
        return self.success_key == "acc" and "acc" in returned and returned.keys() <= _RECORDED_FOR_A_BARE_SCORE


def verdict_under(key: str | None, returned: Mapping[str, Any]) -> bool | None:
    """Whether a reward function's dict holds true, or 1 or more, under `key`. None if it holds no number there."""
    value = None if key is None else _as_number(returned.get(key))
    return None if value is None else value >= 1 - REWARD_TOLERANCE


def _as_number(value: Any) -> float | None:
    """Booleans, and numpy and torch scalars, count. Text, None and NaN do not."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number
