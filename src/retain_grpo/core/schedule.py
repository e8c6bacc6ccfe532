"""Which prompts to roll out next: spaced review, and sampling that favours declining prompts."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from retain_grpo.core.bank import FULL_GROUP, PromptMemoryBank
from retain_grpo.core.groups import Groups
from retain_grpo.core.settings import MemorySettings
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Bools, Floats, Ints, PromptKey


class PromptScheduler:
    """Draws batches of distinct prompts, as positions in `keys`.

    Time is counted in sweeps: one sweep draws as many prompts as were due in it. When fewer are due than a batch
    holds, the next sweeps begin at once, so a batch is always full however many prompts rest.
    """

    def __init__(
        self, bank: PromptMemoryBank, keys: Sequence[PromptKey], settings: MemorySettings, seed: int = 0
    ) -> None:
        self.keys = list(keys)
        self.rng = np.random.default_rng(seed)
        self.sweep = 0
        self._bank = bank
        self._settings = settings
        self._position = {key: position for position, key in enumerate(self.keys)}
        self._interval: Ints = np.zeros(len(self.keys), dtype=np.int64)  # the length of the current rest
        self._due_in: Ints = np.zeros(len(self.keys), dtype=np.int64)  # the sweep in which that rest ends
        self._drawn_in: Ints = np.zeros(len(self.keys), dtype=np.int64)  # the sweep of the latest draw
        self._streak: Ints = np.zeros(len(self.keys), dtype=np.int64)  # the rollouts so far that earn a longer rest
        self._queue: Ints = np.empty(0, dtype=np.int64)  # what is left of a shuffled sweep
        self._draws_left = 0  # what is left of a weighted sweep
        self.weights: Floats = np.ones(len(self.keys))
        self.refresh(self.keys)

    def refresh(self, keys: Sequence[PromptKey]) -> None:
        """Bring the sampling weights of `keys` up to date with the bank."""
        entries = self._bank.entries(keys)
        weights = 1 + self._settings.degradation_gamma * (1 - entries.mean + entries.decline)
        warming_up = entries.visits < max(1, self._bank.settings.warmup_steps)
        self.weights[self._positions(keys)] = np.where(warming_up, 1.0, weights)

    def record(self, groups: Groups) -> Ints:
        """Update the weights and the rests from a step's groups. A rest doubles after each group that earns one.

        Where the bank pools visits, it takes a full group's worth of such rollouts in a row.

        Returns each prompt's new review interval in sweeps, (prompts,). It is 0 for one that does not rest, and for one
        that is not among `keys`, such as a protected prompt.
        """
        scheduled = self.holds(groups.keys)
        keys = list(compress(groups.keys, scheduled))
        self.refresh(keys)
        positions = self._positions(keys)
        doubled = np.minimum(np.maximum(2, 2 * self._interval[positions]), self._settings.review_max_interval)
        perfect = groups.successes == groups.count
        may_rest = perfect & self._are_mastered(groups)
        streak = np.where(perfect[scheduled], self._streak[positions] + groups.count[scheduled], 0)
        is_complete = streak >= (FULL_GROUP if self._bank.pools_visits else 1)
        earned = np.where(is_complete, doubled, np.minimum(self._interval[positions], doubled))
        self._streak[positions] = np.where(is_complete, 0, streak)
        self._interval[positions] = np.where(may_rest[scheduled], earned, 0)
        self._due_in[positions] = self._drawn_in[positions] + self._interval[positions]
        intervals = np.zeros(len(groups.keys), dtype=np.int64)
        intervals[scheduled] = self._interval[positions]
        return intervals

    def _are_mastered(self, groups: Groups) -> Bools:
        """Which prompts are now mastered, if their groups had nothing but successes, (prompts,).

        A shaped reward may never reach the top of its range, so mastery is measured against what that group scored.
        """
        scored_nothing = groups.group_mean == 0
        return scored_nothing | self._bank.are_mastered(groups.after, np.where(scored_nothing, 1.0, groups.group_mean))

    def holds(self, keys: Sequence[PromptKey]) -> Bools:
        """Which of `keys` are drawn by this schedule."""
        return np.array([key in self._position for key in keys], dtype=bool)

    def resting(self) -> Ints:
        """Positions in `keys` of the prompts that are not due in this sweep."""
        return np.flatnonzero(self._due_in > self.sweep)

    def check_batch_size(self, size: int) -> None:
        """Raise RetainError if there are fewer than `size` prompts."""
        if size > len(self.keys):
            raise RetainError(
                f"A batch needs {size} different prompts, and the data has {len(self.keys)}. Lower "
                "data.train_batch_size, or set degradation_gamma and review_max_interval to 0."
            )

    def draw(self, size: int) -> Ints:
        """The next batch: `size` distinct positions in `keys`, none of them resting."""
        self.check_batch_size(size)
        return self._draw_weighted(size) if self._settings.degradation_gamma else self._draw_shuffled(size)

    def _draw_shuffled(self, size: int) -> Ints:
        """Take the next prompts of a shuffled sweep, and begin new sweeps until the batch is full."""
        batch: Ints = np.empty(0, dtype=np.int64)
        while (missing := size - len(batch)) > 0:
            if not len(self._queue):
                self._begin_sweep(batch)
            taken = self._queue[:missing]
            self._queue = self._queue[missing:]
            taken = taken[(self._due_in[taken] <= self.sweep) & ~np.isin(taken, batch)]
            self._drawn_in[taken] = self.sweep
            batch = np.concatenate([batch, taken])
        return batch

    def _begin_sweep(self, batch: Ints) -> None:
        """Move on to the next sweep in which a prompt outside the unfinished `batch` is due, and shuffle it."""
        self.sweep = max(self.sweep + 1, int(np.delete(self._due_in, batch).min()))
        due = self.rng.permutation(np.flatnonzero(self._due_in <= self.sweep))
        # Prompts that the unfinished batch already holds wait at the back, for a later batch.
        self._queue = due[np.argsort(np.isin(due, batch), kind="stable")]

    def _draw_weighted(self, size: int) -> Ints:
        """Draw among the due prompts by their weights. A sweep ends after as many draws as there were prompts due."""
        due = self._due_in <= self.sweep
        if self._draws_left <= 0 or np.count_nonzero(due) < size:
            first_with_enough_due = int(np.partition(self._due_in, size - 1)[size - 1])
            self.sweep = max(self.sweep + 1, first_with_enough_due)
            due = self._due_in <= self.sweep
            self._draws_left = int(np.count_nonzero(due))
        chances = self.weights * due
        chances /= chances.sum()
        batch = self.rng.choice(len(chances), size, replace=False, p=chances)
        self._draws_left -= size
        self._drawn_in[batch] = self.sweep
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The schedule as JSON values, for a checkpoint. The weights are left out, since they follow from the bank."""
        return {
            "keys": self.keys,
            "rng": self.rng.bit_generator.state,
            "sweep": self.sweep,
            "draws_left": self._draws_left,
            "queue": self._queue.tolist(),
            "interval": self._interval.tolist(),
            "due_in": self._due_in.tolist(),
            "drawn_in": self._drawn_in.tolist(),
            "streak": self._streak.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It goes by key, so the data may have been reordered, extended or cut."""
        self.rng.bit_generator.state = state["rng"]
        self.sweep = state["sweep"]
        self._draws_left = state["draws_left"]
        # Each stored prompt's position in today's data, or -1 if it is gone.
        now = np.array([self._position.get(key, -1) for key in state["keys"]], dtype=np.int64)
        present = now >= 0
        self._interval[now[present]] = np.array(state["interval"])[present]
        self._due_in[now[present]] = np.array(state["due_in"])[present]
        self._drawn_in[now[present]] = np.array(state["drawn_in"])[present]
        if "streak" in state:  # since version 5 of a checkpoint's state
            self._streak[now[present]] = np.array(state["streak"])[present]
        queue = now[np.array(state["queue"], dtype=np.int64)]
        self._queue = queue[queue >= 0]
        # A lower review_max_interval than the checkpoint's takes effect at once.
        np.minimum(self._due_in, self._drawn_in + self._settings.review_max_interval, out=self._due_in)
        self.refresh(self.keys)

    def _positions(self, keys: Sequence[PromptKey]) -> Ints:
        return np.fromiter(map(self._position.__getitem__, keys), dtype=np.int64, count=len(keys))
