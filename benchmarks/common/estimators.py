"""The estimators that look only at a step's rewards. A test holds `grpo` and `dr_grpo` to verl's."""

from collections.abc import Callable

import numpy as np

from retain_grpo.core.maxrl import maxrl
from retain_grpo.core.units import GroupUnits
from retain_grpo.util.types import Floats, Ints

_EPSILON = 1e-6
# From rewards and the group of each, numbered from 0, to advantages. All three are (rows,).
Estimator = Callable[[Floats, Ints], Floats]


def dr_grpo(rewards: Floats, group: Ints) -> Floats:
    """The reward less its group's mean."""
    return rewards - _group_mean(rewards, group)


def grpo(rewards: Floats, group: Ints) -> Floats:
    """The same, over the group's sample standard deviation."""
    centred = dr_grpo(rewards, group)
    variance = np.bincount(group, centred**2) / np.maximum(np.bincount(group) - 1, 1)
    return centred / (np.sqrt(variance)[group] + _EPSILON)


def unit_of(estimator: Estimator, n: int) -> float:
    """The advantage of one success among `n - 1` failures."""
    return float(estimator(np.eye(n)[0], np.zeros(n, dtype=np.int64))[0])


def group_units(estimator: Estimator, n: int) -> GroupUnits:
    """That unit, as the plan takes it."""
    unit = unit_of(estimator, n)
    return GroupUnits(lambda _key: unit)


def _group_mean(rewards: Floats, group: Ints) -> Floats:
    return (np.bincount(group, rewards) / np.bincount(group))[group]


ESTIMATORS: dict[str, Estimator] = {"grpo": grpo, "dr_grpo": dr_grpo, "maxrl": maxrl}
