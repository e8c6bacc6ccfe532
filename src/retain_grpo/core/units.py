"""How strongly a kept response is trained on, in terms of the run's own estimator.

A unit is the advantage that the estimator gives one success among `n - 1` failures. Weights are counted in units, so
one weight suits every estimator and reward scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.baseline import ema_terms
from retain_grpo.core.groups import visited
from retain_grpo.core.memory import Observation
from retain_grpo.core.rewards import UNIT_RANGE
from retain_grpo.util.types import Floats, Ints, PromptKey


class Units(Protocol):
    """What the plan needs to know of an estimator."""

    def of_rescues(self, observation: Observation, rollouts: Ints) -> Floats:
        """The unit in the group of each of these failed rollouts."""

    def of_rehearsals(self, keys: Sequence[PromptKey]) -> Floats:
        """The unit of each of these resting prompts."""

    def of_anchors(self, keys: Sequence[PromptKey]) -> Floats:
        """The unit of each of these prompts, whether or not the step holds it."""


@dataclass(frozen=True)
class GroupUnits:
    """For an estimator that looks only at the step's rewards, so that a prompt's unit never changes."""

    unit_of: Callable[[PromptKey], float]

    def of_rescues(self, observation: Observation, rollouts: Ints) -> Floats:
        return self.of_anchors([observation.rewards.keys[row] for row in rollouts])

    def of_rehearsals(self, keys: Sequence[PromptKey]) -> Floats:
        return self.of_anchors(keys)

    def of_anchors(self, keys: Sequence[PromptKey]) -> Floats:
        return np.array([self.unit_of(key) for key in keys])


@dataclass(frozen=True)
class EmaUnits:
    """For `ema_grpo`, whose unit is `hi - baseline`."""

    bank: PromptMemoryBank
    range_of: Callable[[PromptKey], tuple[float, float]] = lambda _key: UNIT_RANGE

    def of_rescues(self, observation: Observation, rollouts: Ints) -> Floats:
        terms = ema_terms(self.bank.settings, observation.rewards, observation.groups)
        return ((observation.rewards.high - terms.baseline) * terms.scale)[rollouts]

    def of_rehearsals(self, keys: Sequence[PromptKey]) -> Floats:
        """A resting prompt's baseline is all but `hi`, so here the weight is in reward units."""
        return np.ones(len(keys))

    def of_anchors(self, keys: Sequence[PromptKey]) -> Floats:
        """With the baseline that a group of one success would leave."""
        n = self.bank.settings.rollout_n
        baseline = visited(self.bank.entries(keys), np.full(len(keys), 1 / n), n).mean
        return (1 - baseline) * np.array([high - low for low, high in map(self.range_of, keys)])
