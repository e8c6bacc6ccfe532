"""Tells a real change in a problem's pass rate from sampling noise."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from retain_grpo.util.types import Bools, Floats, Ints

FALSE_DISCOVERY_RATE = 0.05


@dataclass(frozen=True)
class Falls:
    """Which problems fell between two measurements. Arrays are (problems,). Swap the measurements to find rises."""

    p_value: Floats
    significant: Bools
    raw: int  # problems whose observed rate fell at all
    raw_by_noise: float  # how many would, had nothing changed


def find_falls(
    n_before: Ints, c_before: Ints, n_after: Ints, c_after: Ints, fdr: float = FALSE_DISCOVERY_RATE
) -> Falls:
    """Fisher's exact test, one-sided, for each problem; then Benjamini-Hochberg over all of them."""
    # Counts repeat a great deal, and scipy takes a while for each.
    distinct, copies = np.unique(np.stack([n_before, c_before, n_after, c_after], axis=1), axis=0, return_inverse=True)
    n0, c0, n1, c1 = distinct.T
    # With no change, the successes of both measurements are dealt among their samples at random.
    later_successes = stats.hypergeom(n0 + n1, c0 + c1, n1)
    p_value = later_successes.cdf(c1).clip(0, 1)[copies.ravel()]
    most_that_is_a_fall = ((c0 + c1) * n1 - 1) // (n0 + n1)
    by_noise = later_successes.cdf(most_that_is_a_fall)[copies.ravel()].sum()
    fell = c_after * n_before < c_before * n_after
    return Falls(p_value, fell & (stats.false_discovery_control(p_value) <= fdr), int(fell.sum()), float(by_noise))
