"""How strongly a kept response is trained on, in terms of the run's own estimator.

A unit is the advantage that the estimator gives one success among `n - 1` failures. Weights are counted in units, so
one weight suits every estimator and reward scale. `retain_grpo` has no such group, and takes GRPO's unit at n = 8.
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
    """An estimator's unit for each kind of replay. Each method returns one number for each prompt that it is given."""

    def of_rescues(self, observation: Observation, rollouts: Ints) -> Floats:
        """The unit in each failed group. `rollouts` has the position in `observation` of one rollout of each."""

    def of_anchors(self, keys: Sequence[PromptKey]) -> Floats:
        """The unit of each of these prompts, whether or not the step holds it."""


@dataclass(frozen=True)
class GroupUnits:
    """The units of an estimator such as GRPO, which looks only at the step's rewards. They never change."""

    unit_of: Callable[[PromptKey], float]

    def of_rescues(self, observation: Observation, rollouts: Ints) -> Floats:
        return self.of_anchors([observation.rewards.keys[row] for row in rollouts])

    def of_anchors(self, keys: Sequence[PromptKey]) -> Floats:
        return np.array([self.unit_of(key) for key in keys])


RETAIN_UNITS = GroupUnits(lambda _key: 2.475)


@dataclass(frozen=True)
class EmaUnits:
    """The units of `ema_grpo`: `hi - baseline`, where the baseline follows the bank."""

    bank: PromptMemoryBank
    range_of: Callable[[PromptKey], tuple[float, float]] = lambda _key: UNIT_RANGE

    def of_rescues(self, observation: Observation, rollouts: Ints) -> Floats:
        """What a success would have got in each group, with the step's own baseline and filter."""
        terms = ema_terms(self.bank.settings, observation.rewards, observation.groups)
        return ((observation.rewards.high - terms.baseline) * terms.scale)[rollouts]

    def of_anchors(self, keys: Sequence[PromptKey]) -> Floats:
        """What a success would get if each prompt were rolled out now, and had that one success."""
        n = self.bank.settings.rollout_n
        baseline = visited(self.bank, self.bank.entries(keys), np.full(len(keys), 1 / n), n).mean
        return (1 - baseline) * np.array([high - low for low, high in map(self.range_of, keys)])
