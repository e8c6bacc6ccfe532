"""The interval of the estimate in `core/mixture.py`: how many prompts of a whole set may have fallen.

It is the profile likelihood's, and holds every share of fallen prompts for which some mixture fits the counts nearly as
well as the best. So it also spans what few rollouts cannot tell apart, such as many slight falls from a few deep ones.
Resampling the prompts would miss that.
"""

import math
from functools import cache

import numpy as np
from scipy import optimize

from retain_grpo.core.mixture import FALLEN, Counts, Mixture
from retain_grpo.util.types import Floats

_Z = 1.96  # for 95%
_NEWTON_STEPS = 30
_STEP_SIZES = (0.99, 0.5, 0.25, 0.1, 0.03)
_SETTLED = 0.01  # a gain in log-likelihood below which a fit is done
_CONSTRAINT_WEIGHT = 30  # for each prompt


def fallen_interval(counts: Counts, fitted: Mixture) -> tuple[int, int]:
    """The least and the most prompts that may have fallen, at 95%. `fitted` is the estimate, which it always holds."""
    profile = _Profile(counts, fitted)
    prompts = int(counts.prompts.sum())
    best = profile.log_likelihood(None)
    # No fit can reach a share of exactly 0 or 1 from the inside, so a tenth of a prompt stands for none.
    least = 0.1 / prompts
    estimate = min(max(fitted.fallen_share, least), 1 - least)

    @cache
    def excess(share: float) -> float:
        """Above 0 where a share fits significantly worse than the best. The root makes it nearly linear."""
        return math.sqrt(2 * max(0, best - profile.log_likelihood(share))) - _Z

    def bound(end: float) -> float:
        if excess(end) <= 0:
            return end
        if excess(estimate) >= 0:
            return estimate
        return optimize.brentq(excess, estimate, end, xtol=0.3 / prompts, rtol=0.01)

    return round(prompts * bound(least)), round(prompts * bound(1 - least))


class _Profile:
    """The best fit to some counts for each share of fallen prompts. A mixture here is flat, (grid points,)."""

    def __init__(self, counts: Counts, fitted: Mixture) -> None:
        rows, columns = np.nonzero(counts.prompts)
        self._prompts = counts.prompts[rows, columns]  # (cells,): those of the table that some prompt is in
        self._likelihoods = (counts.before[rows, :, None] * counts.after[columns, None, :]).reshape(len(rows), -1)
        self._fallen = FALLEN.ravel()
        self._start = 0.999 * fitted.shares.ravel() + 0.001 / FALLEN.size

    def log_likelihood(self, fallen_share: float | None) -> float:
        """That of the best mixture with this share of fallen prompts, or with any.

        EM would take minutes to get near enough. Each Newton step here is one non-negative least squares problem, in
        which heavy rows hold the totals in place.
        """
        if fallen_share is None:
            shares = self._start
            parts = np.ones((1, len(shares)))
            totals = np.ones(1)
        else:
            shares = self._start_with(fallen_share)
            parts = np.stack([self._fallen, 1 - self._fallen])
            totals = np.array([fallen_share, 1 - fallen_share])
        weight = _CONSTRAINT_WEIGHT * self._prompts.sum()
        roots = np.sqrt(self._prompts)
        constraints = weight * np.column_stack([parts, totals])
        for _ in range(_NEWTON_STEPS):
            scaled = self._likelihoods * (roots / (self._likelihoods @ shares))[:, None]
            system = np.vstack([_with_fewer_rows(np.column_stack([scaled, 2 * roots])), constraints])
            goal, _ = optimize.nnls(system[:, :-1], system[:, -1], maxiter=100 * len(shares))
            before = self._fit_of(shares)
            shares = max([shares, *(shares + size * (goal - shares) for size in _STEP_SIZES)], key=self._fit_of)
            if self._fit_of(shares) - before < _SETTLED:
                break
        return self._fit_of(shares)

    def _fit_of(self, shares: Floats) -> float:
        return float(self._prompts @ np.log(self._likelihoods @ shares))

    def _start_with(self, fallen_share: float) -> Floats:
        """The start, blended with its own fallen or steady part until it has this share of fallen prompts."""
        present = self._start @ self._fallen
        side = float(fallen_share > present)
        part = self._start * (self._fallen == side)
        blend = (fallen_share - present) / (side - present)
        return (1 - blend) * self._start + blend * part / part.sum()


def _with_fewer_rows(system: Floats) -> Floats:
    """A least squares problem with the same solution, and no more rows than columns. Its last column is the target.

    Many kinds of visit make thousands of rows, on which the solver is slow.
    """
    if len(system) <= system.shape[1]:
        return system
    products = system.T @ system
    # Neighbouring points of the grid are nearly alike, so rounding can leave the products short of positive definite.
    padded: Floats = products + np.diag(1e-10 * products.diagonal() + 1e-12)
    return np.asarray(np.linalg.cholesky(padded).T)
