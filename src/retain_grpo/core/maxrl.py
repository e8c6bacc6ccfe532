"""The advantage of MaxRL (Maximum Likelihood Reinforcement Learning, arXiv 2602.02710). It needs no memory."""

import numpy as np

from retain_grpo.util.types import Floats, Ints

_EPSILON = 1e-6


def maxrl(rewards: Floats, group: Ints) -> Floats:
    """`(r - mean) / mean` within each group. All arrays are (rows,), and groups are numbered from 0.

    MaxRL is defined for rewards of 0 and 1. A group with negative rewards is first raised until its lowest is 0,
    so -1 and 1 give the same advantages as 0 and 1, and no advantage exceeds the group's size.
    """
    lowest = np.full(group.max() + 1, np.inf)
    np.minimum.at(lowest, group, rewards)
    above_lowest = rewards - lowest[group]  # exactly 0 where a group's rewards are equal, so that it can be skipped
    mean = (np.bincount(group, above_lowest) / np.bincount(group))[group]
    return (above_lowest - mean) / (mean + lowest.clip(min=0)[group] + _EPSILON)
