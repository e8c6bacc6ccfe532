"""Confidence intervals for means over problems or seeds."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95


def margin_of_error(values: ArrayLike) -> float | None:
    """Half the width of Student's interval for the mean. None for a single value."""
    sample = np.asarray(values, dtype=np.float64)
    if len(sample) < 2:
        return None
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, len(sample) - 1) * stats.sem(sample))


def rate_interval(rates: ArrayLike) -> tuple[float, float]:
    """Wilson's interval for the mean of per-problem rates, with each problem as one trial.

    That errs wide when many rates lie between 0 and 1. Student's errs narrow on a few hard problems, and shrinks to
    a point when all are failed.
    """
    sample = np.asarray(rates, dtype=np.float64)
    mean = float(sample.mean())
    size = len(sample)
    z = float(stats.norm.ppf((1 + CONFIDENCE) / 2))
    centre = mean + z * z / (2 * size)
    half = z * (mean * (1 - mean) / size + (z / (2 * size)) ** 2) ** 0.5
    shrink = 1 + z * z / size
    return min(mean, max(0.0, (centre - half) / shrink)), max(mean, min(1.0, (centre + half) / shrink))
