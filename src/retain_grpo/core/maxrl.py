"""The advantage of MaxRL (Maximum Likelihood Reinforcement Learning, arXiv 2602.02710). It needs no memory."""

import numpy as np

from retain_grpo.util.types import Floats, Ints

_EPSILON = 1e-6


def maxrl(rewards: Floats, group: Ints) -> Floats:
    """`(r - mean) / pass rate` within each group. All arrays are (rows,), and groups are numbered from 0.

    MaxRL is defined for rewards of 0 and 1. Here only a reward above 0 counts toward the pass rate, so -1 and 1 give
    the same advantages, and a penalty cannot make one wrong answer look like a rare success. No advantage exceeds the
    group's size. A NaN or infinite reward is left out, and gets 0.
    """
    valid = np.isfinite(rewards)
    _, group = np.unique(group[valid], return_inverse=True)
    rewards = rewards[valid]
    count = np.bincount(group)
    lowest = np.full(len(count), np.inf)
    np.minimum.at(lowest, group, rewards)
    best = np.zeros(len(count))
    np.maximum.at(best, group, rewards)
    top = best.clip(min=1)  # the reward of a right answer, unless the group shows a higher one
    width = top - lowest.clip(max=0)

    def centred(values: Floats, least: Floats) -> Floats:
        above_least = values - least[group]  # exactly 0 where a group's values are equal, so that it can be skipped
        return above_least - (np.bincount(group, above_least) / count)[group]

    gains = centred(rewards.clip(min=0), lowest.clip(min=0))
    penalties = centred(rewards.clip(max=0), lowest.clip(max=0))
    pass_rate = np.bincount(group, rewards.clip(min=0)) / (count * top)
    # One success is the least that a group can show.
    gain_weight = 1 / (width * np.maximum(pass_rate, 1 / count) + _EPSILON)
    # Penalties share that weight only as far as the best response is a success. With none, they keep their plain size.
    plain_weight = 1 / (width + _EPSILON)
    penalty_weight = plain_weight + (gain_weight - plain_weight) * best / top
    advantages = np.zeros(len(valid))
    advantages[valid] = gains * gain_weight[group] + penalties * penalty_weight[group]
    return advantages
