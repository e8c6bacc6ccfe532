"""Which rows with no advantage stay in the actor's batch, when a KL loss or an entropy bonus gives them a gradient.

A share of those idle rows is drawn, and stands in for all of them. So the policy gradient is exact, and the gradient of
the two regularisers is right on average.
"""

import numpy as np

from retain_grpo.util.types import Bools, Floats

AUTO_SHARE = 0.25  # what `skip_zero_advantage=auto` takes for `idle_row_share`


def regulariser_weights(idle: Bools, share: float, seed: int, step: int) -> Floats:
    """The weight of each row's KL and entropy terms in one update, (rows,). A row of weight 0 is skipped.

    A row that is not `idle` has weight 1. An idle one is drawn with probability `share`, and then has weight
    `1 / share`. With a share of 0, for a loss that has no such terms, every idle row is skipped.

    The drawn positions are evenly spaced from a random start, so at a quarter they hold two of any eight rows in
    sequence. They follow from `seed` and `step` alone: a resume repeats them, and they are known before `idle` is.
    """
    if not share:
        return np.where(idle, 0.0, 1.0)
    start = np.random.default_rng([seed, 2, step]).random()  # streams 0 and 1 are the schedule's and the anchors'
    drawn = np.diff(np.floor(start + share * np.arange(len(idle) + 1))) > 0
    return np.where(idle, drawn / share, 1.0)
