"""Rewards and their scale. The bank holds values in [0, 1]; advantages stay in reward units."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Bools, Floats, PromptKey

UNIT_RANGE = (0.0, 1.0)
# Rewards pass through float32 in verl.
REWARD_TOLERANCE = 1e-6


@dataclass(frozen=True)
class RewardScale:
    """The reward range [lo, hi] of each data source: the one that the user declared, or that of verl's scorer."""

    declared: tuple[float, float] | None = None
    builtin_scorer: bool = True

    def range_of(self, data_source: str) -> tuple[float, float]:
        """The rewards of a wrong and of a right answer."""
        if self.declared is not None:
            return self.declared
        # verl sends these sources to its math_dapo scorer, which marks answers -1 or +1.
        signed = data_source in ("math", "math_dapo", "math_dapo_reasoning") or data_source.startswith("aime")
        return (-1.0, 1.0) if signed and self.builtin_scorer else UNIT_RANGE


@dataclass(frozen=True)
class Rewards:
    """What some rollouts scored, on what scale, and which of them succeeded. Every field is (rollouts,)."""

    keys: Sequence[PromptKey]
    value: Floats  # NaN or infinite where the reward is invalid
    low: Floats
    high: Floats
    success: Bools
    keepable: Bools  # the successes that may be kept for replay

    @classmethod
    def of(
        cls,
        keys: Sequence[PromptKey],
        values: object,
        ranges: ArrayLike = UNIT_RANGE,
        success: ArrayLike | None = None,
        may_keep: ArrayLike = True,
    ) -> "Rewards":
        """Rewards from one prompt key and one value for each rollout. A value of None is invalid.

        `ranges` is one [lo, hi], or (rollouts, 2). Without `success`, a reward of `hi` or more is a success.
        Where `may_keep` is false, a success counts as one but is not kept.
        """
        value = per_rollout("rewards", values, len(keys))
        low, high = np.broadcast_to(np.asarray(ranges, dtype=np.float64), (len(keys), 2)).T
        if success is None:
            success = value >= high - REWARD_TOLERANCE * (high - low)
        succeeded = np.asarray(success, dtype=bool) & np.isfinite(value)
        return cls(keys, value, low, high, succeeded, succeeded & np.asarray(may_keep, dtype=bool))

    @cached_property
    def valid(self) -> Bools:
        """Which rewards are finite numbers. The others are left out of every mean."""
        return np.isfinite(self.value)

    @cached_property
    def scaled(self) -> Floats:
        """The rewards on a scale that is 0 at `low` and 1 at `high`, not clipped. 0 for an invalid reward."""
        return np.where(self.valid, (self.value - self.low) / (self.high - self.low), 0.0)

    @property
    def outside_range(self) -> Bools:
        """Which rewards are below `low` or above `high`, and so are clipped in the bank."""
        return (self.scaled < -REWARD_TOLERANCE) | (self.scaled > 1 + REWARD_TOLERANCE)

    def check_default_range(self, largest_penalty: float = 0.0) -> None:
        """Refuse a reward that shows the assumed range to be wrong. A known penalty may take one that far below it."""
        floor = -largest_penalty / (self.high - self.low) - REWARD_TOLERANCE
        unexplained = (self.scaled < floor) | (self.scaled > 1 + REWARD_TOLERANCE)
        if unexplained.any():
            row = int(unexplained.argmax())
            raise RetainError(
                f"Prompt {self.keys[row]!r} got the reward {self.value[row]:g}, outside the default range "
                f"[{self.low[row]:g}, {self.high[row]:g}]. Set reward_range=[lo,hi] to the rewards of a wrong and a "
                "right answer."
            )


def per_rollout(name: str, values: object, rollouts: int) -> Floats:
    """`values` as floats of shape (rollouts,), with None as NaN. Anything else is refused by `name`."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise RetainError(f"{name} must be numbers, one per rollout: {error}") from None
    if array.shape != (rollouts,):
        raise RetainError(
            f"There are {rollouts} prompt keys, but {name} has shape {array.shape}. Give one per rollout."
        )
    return array
