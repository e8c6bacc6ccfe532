"""Estimates how much of a set of prompts fell, where no one prompt has the rollouts to show that it did.

Each prompt has a true pass rate before and another after, and we see only a few rollouts of each. The shares of the
prompts that have each pair of rates, on a grid, are fitted to the success counts by maximum likelihood.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from retain_grpo.util.types import Floats, Ints, PromptKey

FALL = 0.25  # a prompt "fell" if its true pass rate did so by this much or more
FEWEST_PROMPTS = 20
# With fewer rollouts a visit, very different mixtures fit alike, and the fit's start would decide between them.
FEWEST_ROLLOUTS = 4

RATES = np.linspace(0, 1, 21)
DROP = RATES[:, None] - RATES[None, :]  # (rates before, rates after)
# How much of each point of the grid counts as fallen. One at exactly FALL stands for as many lesser falls as greater.
FALLEN = np.where(np.isclose(DROP, FALL), 0.5, DROP > FALL)

# Half of the start is on "no change". From an even start, a steady set would seem to lose and gain a point or two.
_START = (np.eye(len(RATES)) / len(RATES) + 1 / DROP.size) / 2
_ITERATIONS = 1000


class Pair(NamedTuple):
    """A prompt's two visits."""

    rollouts_before: int
    right_before: int
    rollouts_after: int
    right_after: int


@dataclass(frozen=True)
class Counts:
    """How many prompts had each sample before and each after. A sample is so many right of so many rollouts."""

    prompts: Floats  # (samples before, samples after)
    before: Floats  # (samples before, RATES): a sample's likelihood at each rate, up to a factor
    after: Floats  # (samples after, RATES)
    can_estimate: bool  # whether most prompts had FEWEST_ROLLOUTS in both visits

    @classmethod
    def of(cls, tally: Mapping[tuple[int, ...], int]) -> "Counts":
        """From the number of prompts that had each `Pair` of visits."""
        pairs = np.array(list(tally))
        copies = np.array(list(tally.values()))
        before, rows = np.unique(pairs[:, :2], axis=0, return_inverse=True)
        after, columns = np.unique(pairs[:, 2:], axis=0, return_inverse=True)
        prompts = np.zeros((len(before), len(after)))
        prompts[rows.ravel(), columns.ravel()] = copies
        has_enough = pairs[:, [0, 2]].min(axis=1) >= FEWEST_ROLLOUTS
        return cls(prompts, _likelihoods(before), _likelihoods(after), 2 * copies[has_enough].sum() > copies.sum())


@dataclass(frozen=True)
class Mixture:
    """The share of a set's prompts at each (pass rate before, pass rate after), as (RATES, RATES)."""

    shares: Floats

    @classmethod
    def fit(cls, counts: Counts) -> "Mixture":
        """Fit by expectation-maximisation. Its cost depends on the kinds of sample, and not on the prompts."""
        observed = counts.prompts / counts.prompts.sum()
        shares = _START
        for _ in range(_ITERATIONS):
            expected = np.maximum(counts.before @ shares @ counts.after.T, 1e-200)
            # The floor keeps shares out of the subnormal numbers, which are many times slower.
            shares = np.maximum(shares * (counts.before.T @ (observed / expected) @ counts.after), 1e-100)
        return cls(shares)

    @property
    def fallen_share(self) -> float:
        return float((self.shares * FALLEN).sum())

    @property
    def points_lost(self) -> float:
        """What all falls, however slight, took from the set's mean pass rate, in percentage points."""
        return float(100 * (self.shares * DROP.clip(min=0)).sum())

    @property
    def points_gained(self) -> float:
        return float(100 * (self.shares * (-DROP).clip(min=0)).sum())


class FirstAndLatest:
    """Each prompt's first and latest visit in a run, tallied as they come, so that a fit costs the same at any size."""

    def __init__(self) -> None:
        self._first: dict[PromptKey, tuple[int, int]] = {}
        self._pairs: dict[PromptKey, Pair] = {}
        self._tally: Counter[tuple[int, ...]] = Counter()

    def record(self, keys: list[PromptKey], rollouts: Ints, right: Ints) -> None:
        """Add some visits, in the order in which they happened. The arrays are (visits,), as `keys` is."""
        for key, count, successes in zip(keys, rollouts.tolist(), right.tolist(), strict=True):
            if key not in self._first:
                self._first[key] = (count, successes)
                continue
            if key in self._pairs:
                self._tally[self._pairs[key]] -= 1
            self._pairs[key] = Pair(*self._first[key], count, successes)
            self._tally[self._pairs[key]] += 1

    def estimated_fallen(self) -> float | None:
        """How many prompts fell from their first visit to their latest. None if there are too few samples to say."""
        if len(self._pairs) < FEWEST_PROMPTS:
            return None
        counts = Counts.of(+self._tally)
        return len(self._pairs) * Mixture.fit(counts).fallen_share if counts.can_estimate else None


def _likelihoods(samples: Ints) -> Floats:
    """From (samples, 2), the rollouts and the right ones, to (samples, RATES). Each row's largest value is 1."""
    rollouts, right = samples.T[:, :, None]
    rates = RATES.clip(1e-9, 1 - 1e-9)
    logs = right * np.log(rates) + (rollouts - right) * np.log1p(-rates)
    return np.exp((logs - logs.max(axis=1, keepdims=True)).clip(min=-100))
