"""The per-prompt memory: a moving mean, the first mean, a visit count and fading counts for each prompt."""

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
WINDOW = 32  # about how many of a prompt's last rollouts its counts hold
FADING = 1 - 1 / WINDOW  # what each new rollout of a prompt leaves of its counts
FULL_GROUP = 8  # where visits are pooled, mastery, review and luck are judged on so many rollouts


def is_mastered(means: Floats, rollout_n: int) -> Bools:
    """Whether each mean is strictly above tau = (n-1)/n. False for the NaN of an unseen prompt."""
    return means > (rollout_n - 1) / rollout_n + MEAN_TOLERANCE


def dynamic_alpha(old_means: Floats, group_means: Floats, rollout_n: int) -> Floats:
    """The weight of the old mean: (n-1)/n when the group agrees with it, down to 1/n when it contradicts it."""
    return 1 / rollout_n + (rollout_n - 2) / rollout_n * (1 - np.abs(group_means - old_means))


@dataclass(frozen=True)
class Entries:
    """Bank values for some prompts, each of shape (prompts,). An unseen prompt has counts of 0 and NaN means."""

    mean: Floats
    initial_mean: Floats
    visits: Ints
    successes: Floats  # `S`: the sum of its scaled rewards, with older ones fading
    rollouts: Floats  # `N`: their number, fading likewise

    @classmethod
    def of_means(cls, mean: Floats, initial_mean: Floats, visits: Ints, rollout_n: int) -> "Entries":
        """Entries from a bank that has no `S` and `N`, as if each visit had had `rollout_n` rollouts at the mean."""
        left_by_a_visit = FADING**rollout_n
        rollouts = rollout_n * ((1 - left_by_a_visit**visits) / (1 - left_by_a_visit))
        return cls(mean, initial_mean, visits, mean * rollouts, rollouts)

    def __getitem__(self, rows: Ints | slice) -> "Entries":
        return Entries(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def decline(self) -> Floats:
        """How far each mean has fallen below its first value; 0 for an unseen prompt."""
        return np.fmax(self.initial_mean - self.mean, 0.0)

    @property
    def in_full_group(self) -> Floats:
        """How many rollouts of a full group each prompt has had, where visits are pooled."""
        return np.minimum(np.ceil(self.rollouts), FULL_GROUP)

    @property
    def regressed(self) -> Bools:
        return self.decline > MEAN_TOLERANCE


class PromptMemoryBank:
    """Remembers how well each prompt has been solved: the moving mean mu, its first value mu_0, visits, S and N.

    Keys are strings or integers, and 1 and "1" differ. `entries` and `put` work on many prompts at once.
    `retain_grpo.PromptMemoryBank` adds `save` and `load`.

    `retain_grpo` sets `pools_visits`, since a pair says too little to move a mean or to show mastery. A mean is then
    `S / N`, and means the same at any n.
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
        self.pools_visits = False
        self.overall_mean: float | None = None  # `b`, the moving mean of the steps' rewards under `retain_grpo`
        # Slot 0 stands for every unseen prompt, so a look-up needs no branch.
        self._slots: dict[PromptKey, int] = {}
        self._columns = Entries(
            mean=np.full(1, np.nan),
            initial_mean=np.full(1, np.nan),
            visits=np.zeros(1, dtype=np.int64),
            successes=np.zeros(1),
            rollouts=np.zeros(1),
        )

    @classmethod
    def from_settings(cls, settings: BankSettings, pools_visits: bool = False) -> "PromptMemoryBank":
        bank = cls(**asdict(settings))
        bank.pools_visits = pools_visits
        return bank

    @property
    def group_size(self) -> int:
        """The n by which mastery, review and luck are judged."""
        return FULL_GROUP if self.pools_visits else self.settings.rollout_n

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, key: object) -> bool:
        return key in self._slots

    def __iter__(self) -> Iterator[PromptKey]:
        return iter(self._slots)

    def mean(self, key: PromptKey) -> float:
        """The moving mean, in [0, 1]. Raises KeyError for an unseen prompt."""
        return float(self._columns.mean[self._slots[key]])

    def initial_mean(self, key: PromptKey) -> float:
        """The mean of the first visit. Raises KeyError for an unseen prompt."""
        return float(self._columns.initial_mean[self._slots[key]])

    def visits(self, key: PromptKey) -> int:
        """How many groups of this prompt the bank has seen; 0 for an unseen prompt."""
        return int(self._columns.visits[self._slots.get(key, 0)])

    def is_mastered(self, key: PromptKey) -> bool:
        """Whether the prompt is mastered. False for an unseen prompt, where `mean` raises KeyError."""
        return bool(self.are_mastered(self.entries([key]))[0])

    def are_mastered(self, entries: Entries, full_score: Floats | float = 1.0) -> Bools:
        """Whether each mean is above (n-1)/n of `full_score`, which must be above 0: (prompts,).

        Where visits are pooled, n is 8, and the mean must stay that high if the next rollout fails. So it takes eight
        successes to master a new prompt, however they come.
        """
        level = entries.successes / (entries.rollouts + 1) if self.pools_visits else entries.mean
        return is_mastered(level / full_score, self.group_size)

    def entries(self, keys: Sequence[PromptKey]) -> Entries:
        """A copy of the values of `keys`, in their order. Unseen prompts are allowed."""
        return self._columns[self._find(keys)]

    def put(self, keys: Sequence[PromptKey], entries: Entries) -> None:
        """Set the entries of distinct `keys`, adding those that are new."""
        slots = self._find(keys)
        new = np.flatnonzero(slots == 0)
        first = len(self) + 1
        end = first + len(new)
        if end > (room := len(self._columns.mean)):
            size = max(end, room * 5 // 4)
            self._columns = Entries(**{name: np.resize(column, size) for name, column in vars(self._columns).items()})
        slots[new] = np.arange(first, end)
        self._slots.update(zip(map(keys.__getitem__, new.tolist()), range(first, end), strict=True))
        for name, column in vars(self._columns).items():
            column[slots] = getattr(entries, name)

    def absorb(self, other: "PromptMemoryBank") -> None:
        """Take over every entry of `other`, keeping this bank's settings."""
        self.put(list(other), other.all_entries())

    def all_entries(self) -> Entries:
        """The values of every prompt, in the order of iteration. The arrays are views, and not copies."""
        return self._columns[1 : len(self) + 1]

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
