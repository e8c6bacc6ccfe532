"""The per-prompt memory: a moving mean, the first mean and a visit count for each prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import repeat
from typing import Any

import numpy as np

from retain_grpo.core.settings import BankSettings
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Bools, Floats, Ints, PromptKey

# A mean that equals tau on paper can exceed it by rounding.
MEAN_TOLERANCE = 1e-9


def is_mastered(means: Floats, rollout_n: int) -> Bools:
    """Whether each mean is strictly above tau = (n-1)/n. False for the NaN of an unseen prompt."""
    return means > (rollout_n - 1) / rollout_n + MEAN_TOLERANCE


def dynamic_alpha(old_means: Floats, group_means: Floats, rollout_n: int) -> Floats:
    """The weight of the old mean: (n-1)/n when the group agrees with it, down to 1/n when it contradicts it."""
    return 1 / rollout_n + (rollout_n - 2) / rollout_n * (1 - np.abs(group_means - old_means))


@dataclass(frozen=True)
class Entries:
    """Bank values for some prompts, each of shape (prompts,). An unseen prompt has 0 visits and NaN means."""

    mean: Floats
    initial_mean: Floats
    visits: Ints

    @property
    def decline(self) -> Floats:
        """How far each mean has fallen below its first value; 0 for an unseen prompt."""
        return np.fmax(self.initial_mean - self.mean, 0.0)

    @property
    def regressed(self) -> Bools:
        return self.decline > MEAN_TOLERANCE


class PromptMemoryBank:
    """Remembers how well each prompt has been solved: the paper's moving mean mu, its first value mu_0, and visits.

    Keys are strings or integers, and 1 and "1" differ. `entries` and `put` work on many prompts at once.
    `retain_grpo.PromptMemoryBank` adds `save` and `load`.
    """

    def __init__(
        self,
        rollout_n: int = 8,
        warmup_steps: int = 1,
        kl_gamma: float = 0.0,
        mastery_soft_alpha: float = 0.0,
        *,
        mastery_filter: str = "zero",
        reward_range: tuple[float, float] | None = None,
    ) -> None:
        self.settings = BankSettings(
            rollout_n, warmup_steps, kl_gamma, mastery_soft_alpha, mastery_filter, reward_range
        )
        self.measured_with: dict[str, Any] = {}
        self.step: int | None = None
        # Slot 0 stands for every unseen prompt, so a look-up needs no branch.
        self._slots: dict[PromptKey, int] = {}
        self._mean = np.full(1, np.nan)
        self._initial_mean = np.full(1, np.nan)
        self._visits = np.zeros(1, dtype=np.int64)

    @classmethod
    def from_settings(cls, settings: BankSettings) -> "PromptMemoryBank":
        return cls(**asdict(settings))

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: object) -> bool:
        return key in self._slots

    def __iter__(self) -> Iterator[PromptKey]:
        return iter(self._slots)

    def mean(self, key: PromptKey) -> float:
        """The moving mean, in [0, 1]. Raises KeyError for an unseen prompt."""
        return float(self._mean[self._slots[key]])

    def initial_mean(self, key: PromptKey) -> float:
        """The mean of the first visit. Raises KeyError for an unseen prompt."""
        return float(self._initial_mean[self._slots[key]])

    def visits(self, key: PromptKey) -> int:
        """How many groups of this prompt the bank has seen; 0 for an unseen prompt."""
        return int(self._visits[self._slots.get(key, 0)])

    def is_mastered(self, key: PromptKey) -> bool:
        """Whether the mean is above (n-1)/n. False for an unseen prompt, where `mean` raises KeyError."""
        return bool(is_mastered(self.entries([key]).mean, self.settings.rollout_n)[0])

    def entries(self, keys: Sequence[PromptKey]) -> Entries:
        """A copy of the values of `keys`, in their order. Unseen prompts are allowed."""
        slots = self._find(keys)
        return Entries(self._mean[slots], self._initial_mean[slots], self._visits[slots])

    def put(self, keys: Sequence[PromptKey], entries: Entries) -> None:
        """Set the entries of distinct `keys`, adding those that are new."""
        slots = self._find(keys)
        new = np.flatnonzero(slots == 0)
        first = len(self) + 1
        end = first + len(new)
        if end > len(self._mean):
            size = max(end, len(self._mean) * 5 // 4)
            self._mean = np.resize(self._mean, size)
            self._initial_mean = np.resize(self._initial_mean, size)
            self._visits = np.resize(self._visits, size)
        slots[new] = np.arange(first, end)
        self._slots.update(zip(map(keys.__getitem__, new.tolist()), range(first, end), strict=True))
        self._mean[slots] = entries.mean
        self._initial_mean[slots] = entries.initial_mean
        self._visits[slots] = entries.visits

    def absorb(self, other: "PromptMemoryBank") -> None:
        """Take over every entry of `other`, keeping this bank's settings."""
        self.put(list(other), other.all_entries())

    def all_entries(self) -> Entries:
        """The values of every prompt, in the order of iteration. The arrays are views, and not copies."""
        used = slice(1, len(self) + 1)
        return Entries(self._mean[used], self._initial_mean[used], self._visits[used])

    def _find(self, keys: Sequence[PromptKey]) -> Ints:
        return np.fromiter(map(self._slots.get, keys, repeat(0)), dtype=np.int64, count=len(keys))


def plain_keys(keys: Any) -> list[PromptKey]:
    """Keys as Python strings and integers. 1.0 and True are refused, since a dict would take them for 1."""
    if isinstance(keys, str):
        raise RetainError("Give one prompt key per rollout, not a single string.")
    values = keys.tolist() if hasattr(keys, "tolist") else list(keys)
    if set(map(type, values)) <= {str, int}:
        return list(values)
    values = [key.item() if isinstance(key, np.generic) else key for key in values]
    for key in values:
        if type(key) not in (str, int):
            raise RetainError(f"A prompt key must be a string or an integer, not {key!r}.")
    return list(values)
