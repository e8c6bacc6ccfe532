"""Finds the prompts whose pass rate fell, wherever in their visits it did.

A fall is a window of visits that did worse than an earlier window. Each prompt has many such comparisons, fixed by its
number of visits alone. Its most telling one gets Fisher's exact test, the p-value is charged for all that were tried
(Bonferroni), and Benjamini-Hochberg then runs over the prompts. So a prompt's lucky best visit proves nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from retain_grpo.runs.forgetting import FALSE_DISCOVERY_RATE, find_falls
from retain_grpo.util.types import Bools, Floats, Ints

SHAPES = ("late", "gradual", "sudden")
# Log-likelihood ratios of a rise, about one-sided p-values of 0.025 and 0.005. They only ever strike comparisons out.
_HINT_OF_RECOVERY = 1.9
_RECOVERY = 3.3
_STEEP = 6  # the same of a fall, less the log of its charge: 7 of 8 and then none, in four visits
_CELLS_AT_ONCE = 200_000
_PLACES_OF_A_FALL = 40


class Window(NamedTuple):
    """Visits `start` up to but not including `stop`, counted from a prompt's first. Arrays hold many windows."""

    start: Ints
    stop: Ints


class Sample(NamedTuple):
    """Rollouts, and how many were right."""

    rollouts: Ints
    right: Ints


@dataclass(frozen=True)
class Comparisons:
    """The pairs of windows that are tried on a prompt: is the `low` one below the earlier, `high` one?

    Every array is (comparisons,). `charge` is the Bonferroni factor, and its reciprocals sum to 1.
    """

    high: Window
    low: Window
    charge: Floats


@dataclass(frozen=True)
class Falls:
    """What became of each prompt. Arrays are (prompts,).

    `high` and `low` are the windows that show the fall. Without one, they are the earlier visits and the last.
    """

    forgotten: Bools  # ended significantly below an earlier level
    recovered: Bools  # fell significantly, and came back
    shape: Ints  # of a forgotten prompt's fall, as a position in SHAPES
    too_few: Bools  # not even a fall from always right to always wrong could have shown
    too_few_if_late: Bools  # such a fall could not have shown, had it come at the last visit
    p_value: Floats  # charged for the comparisons tried, and not for the other prompts
    high: Window
    low: Window
    bar: float  # the p-value that one more forgotten prompt would have had to reach


class _Block:
    """Prompts with the same number of visits, as running totals of shape (prompts, visits + 1)."""

    def __init__(self, prompts: Ints, rollouts: Ints, right: Ints) -> None:
        self.prompts = prompts
        self.visits = rollouts.shape[1]
        self._rollouts = np.pad(rollouts.cumsum(axis=1), ((0, 0), (1, 0)))
        self._right = np.pad(right.cumsum(axis=1), ((0, 0), (1, 0)))

    def sample(self, window: Window) -> Sample:
        """The totals of each prompt in each window, as (prompts, windows)."""
        return Sample(*(totals[:, window.stop] - totals[:, window.start] for totals in (self._rollouts, self._right)))

    def until_end(self, start: Ints) -> Sample:
        return self.sample(Window(start, np.full_like(start, self.visits)))


class _Search:
    """One family of comparisons, and each prompt's most telling one so far."""

    def __init__(self, prompts: int) -> None:
        self.windows = np.zeros((4, prompts), dtype=np.int64)  # the start and stop of high, then of low
        self._counts = np.zeros((4, prompts), dtype=np.int64)  # rollouts and right of high, then of low
        self._charge = np.full(prompts, np.inf)

    def add(self, block: _Block, tried: Comparisons, high: Sample, admitted: Bools) -> None:
        """Test each low window against the rollouts in `high`. That and `admitted` are (prompts, comparisons)."""
        low = block.sample(tried.low)
        evidence = _evidence_of_fall(high, low)
        merit = np.where((evidence > 0) & admitted, evidence - np.log(tried.charge), -np.inf)
        rows = np.flatnonzero(np.isfinite(merit.max(axis=1)))
        best = merit.argmax(axis=1)[rows]
        prompts = block.prompts[rows]
        self.windows[:, prompts] = [edge[best] for edge in (*tried.high, *tried.low)]
        self._counts[:, prompts] = [counts[rows, best] for counts in (*high, *low)]
        self._charge[prompts] = tried.charge[best]

    def p_values(self) -> Floats:
        p_value = np.ones(len(self._charge))
        fell = np.isfinite(self._charge)
        p_value[fell] = np.minimum(1, find_falls(*self._counts[:, fell]).p_value * self._charge[fell])
        return p_value


def search_falls(visits: pd.DataFrame, prompts: int) -> Falls:
    """Find which of `prompts` prompts were forgotten or recovered, at `FALSE_DISCOVERY_RATE`.

    `visits` has `prompt` (0 to `prompts` - 1), `count` and `successes`, ordered by prompt and then by time.
    """
    prompt, count, successes = (visits[name].to_numpy() for name in ("prompt", "count", "successes"))
    length = np.bincount(prompt, minlength=prompts)
    first = length.cumsum() - length
    endings = _Search(prompts)
    dips = _Search(prompts)
    least_p = np.ones(prompts)
    least_late_p = np.ones(prompts)
    for block in _blocks(first, length, count, successes):
        least_p[block.prompts], least_late_p[block.prompts] = _least_p_values(block)
        tried = _endings(block.visits)
        endings.add(block, tried, block.sample(tried.high), _stays_low(block, tried))
        if block.visits > 2:
            tried = _dips(block.visits)
            dips.add(block, tried, _around_dip(block, tried), _comes_back(block, tried))

    # Fisher's test holds given a prompt's total, so those that were always right or always wrong need not be charged.
    right = np.bincount(prompt, successes, prompts)
    tested = (length > 1) & (right > 0) & (right < np.bincount(prompt, count, prompts))
    ending_p = endings.p_values()
    dip_p = dips.p_values()
    forgotten = _discoveries(ending_p, tested)
    recovered = _discoveries(dip_p, tested & ~forgotten)
    bar = FALSE_DISCOVERY_RATE * min(1, (forgotten.sum() + 1) / max(1, tested.sum()))

    last = np.maximum(length - 1, 0)
    windows = np.select(
        [forgotten, recovered], [endings.windows, dips.windows], [np.zeros_like(last), last, last, length]
    )
    shape = np.zeros(prompts, dtype=np.int64)
    for each in np.flatnonzero(forgotten):
        since_high = slice(first[each] + windows[0, each], first[each] + length[each])
        shape[each] = SHAPES.index(_shape(successes[since_high] / count[since_high], length[each]))
    unsettled = ~forgotten & ~recovered
    return Falls(
        forgotten=forgotten,
        recovered=recovered,
        shape=shape,
        too_few=unsettled & (least_p > bar),
        too_few_if_late=unsettled & (least_late_p > bar),
        p_value=np.where(recovered, dip_p, ending_p),
        high=Window(*windows[:2]),
        low=Window(*windows[2:]),
        bar=bar,
    )


def _blocks(first: Ints, length: Ints, count: Ints, successes: Ints) -> Iterator[_Block]:
    for visits in np.unique(length[length > 1]).tolist():
        alike = np.flatnonzero(length == visits)
        at_once = max(1, _CELLS_AT_ONCE // len(_endings(visits).charge))
        for start in range(0, len(alike), at_once):
            prompts = alike[start : start + at_once]
            rows = first[prompts, None] + np.arange(visits)
            yield _Block(prompts, count[rows], successes[rows])


def _discoveries(p_value: Floats, tested: Bools) -> Bools:
    found = np.zeros(len(p_value), dtype=bool)
    found[tested] = stats.false_discovery_control(p_value[tested]) <= FALSE_DISCOVERY_RATE
    return found


def _doublings(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]


def _lengths(most: int) -> list[int]:
    """The lengths of windows that are tried: 1, 2, 3, 4, 6, 8, 12 and so on, up to `most`."""
    return sorted({length for each in _doublings(most) for length in (each, each * 3 // 2) if length <= most})


@lru_cache(maxsize=4)
def _endings(visits: int) -> Comparisons:
    """The last few visits, against windows of every size anywhere before them."""
    edges: set[tuple[int, int, int, int]] = set()
    for split in (visits - length for length in _lengths(visits - 1)):
        edges.add((0, split, split, visits))
        for size in _doublings(split):
            edges.update((stop - size, stop, split, visits) for stop in (size, *range(split, size - 1, -size)))
    return _comparisons(edges)


@lru_cache(maxsize=4)
def _dips(visits: int) -> Comparisons:
    """Windows that end before the last visit, each with some visits that led up to it."""
    edges: set[tuple[int, int, int, int]] = set()
    for length in _lengths(visits - 2):
        for start in range(visits - 1 - length, 0, -max(1, length // 2)):
            edges.update((start - size, start, start, start + length) for size in (start, *_doublings(start)))
    return _comparisons(edges)


def _comparisons(edges: set[tuple[int, int, int, int]]) -> Comparisons:
    """Charge each comparison. The few with all earlier visits find the commonest falls, and get half of the budget."""
    high_start, high_stop, low_start, low_stop = np.array(sorted(edges)).T
    whole_past = (high_start == 0) & (high_stop == low_start)
    weight = np.where(whole_past, 1 / whole_past.sum(), 1 / max(1, (~whole_past).sum()))
    return Comparisons(Window(high_start, high_stop), Window(low_start, low_stop), weight.sum() / weight)


def _stays_low(block: _Block, tried: Comparisons) -> Bools:
    """Which comparisons show how a prompt ended: not those whose low window hints at a rise in its last visits."""
    starts, which = np.unique(tried.low.start, return_inverse=True)
    earlier, later = np.triu_indices(len(starts), 1)
    rises = _evidence_of_fall(block.until_end(starts[later]), block.sample(Window(starts[earlier], starts[later])))
    steady = [(rises[:, earlier == start] < _HINT_OF_RECOVERY).all(axis=1) for start in range(len(starts))]
    return np.stack(steady, axis=1)[:, which]


def _around_dip(block: _Block, tried: Comparisons) -> Sample:
    """What a dip is tested against: its high window and, where the fall from that is steep, all visits after it.

    An early dip has too few visits before it to stand out among many prompts. But against the later visits, any
    unlucky visit just before a prompt was learnt would pass for a dip.
    """
    high = block.sample(tried.high)
    after = block.until_end(tried.low.stop)
    is_steep = _evidence_of_fall(high, block.sample(tried.low)) - np.log(tried.charge) >= _STEEP
    return Sample(high.rollouts + is_steep * after.rollouts, high.right + is_steep * after.right)


def _comes_back(block: _Block, tried: Comparisons) -> Bools:
    """Which comparisons recover: the visits after the low window are clearly above it, and regain half of the loss."""
    high = block.sample(tried.high)
    low = block.sample(tried.low)
    after = block.until_end(tried.low.stop)
    halfway = (high.right / high.rollouts + low.right / low.rollouts) / 2
    return (after.right >= halfway * after.rollouts) & (_evidence_of_fall(after, low) >= _RECOVERY)


def _evidence_of_fall(high: Sample, low: Sample) -> Floats:
    """The log-likelihood ratio of two rates to one, or 0 where `low` is not lower. It ranks as Fisher's test does."""
    both = Sample(high.rollouts + low.rollouts, high.right + low.right)
    whole_numbers = np.arange(both.rollouts.max(initial=0) + 1)
    x_log_x = special.xlogy(whole_numbers, whole_numbers)

    def log_likelihood(sample: Sample) -> Floats:
        return x_log_x[sample.right] + x_log_x[sample.rollouts - sample.right] - x_log_x[sample.rollouts]

    is_lower = low.right * high.rollouts < high.right * low.rollouts
    return is_lower * (log_likelihood(high) + log_likelihood(low) - log_likelihood(both))


def _least_p_values(block: _Block) -> tuple[Floats, Floats]:
    """The p-value of a fall from always right to always wrong: at the most telling visit, and at the last."""
    tried = _endings(block.visits)
    whole_past = (tried.high.start == 0) & (tried.high.stop == tried.low.start)
    later = block.until_end(tried.low.start[whole_past]).rollouts
    total = block.until_end(np.array([0])).rollouts
    p_values = tried.charge[whole_past] / special.binom(total, later)
    return p_values.min(axis=1), p_values[:, -1]


def _shape(rates: Floats, visits: int) -> str:
    """Which of SHAPES a fall has. To be gradual, a slope must fit it clearly better than one step does.

    `rates` run from the high window to the last of the prompt's `visits`.
    """
    starts, lengths, ramps = _ramps(len(rates))
    centred = rates - rates.mean()
    unexplained = centred @ centred - (ramps @ centred).clip(min=0) ** 2
    step = np.where(lengths == 1, unexplained, np.inf).argmin()
    if unexplained[lengths > 2].min(initial=np.inf) < unexplained[step] * (1 - 2 / len(rates)):
        return "gradual"
    visits_after_step = len(rates) - 1 - starts[step]
    return "late" if visits_after_step <= max(1, visits // 5) else "sudden"


@lru_cache(maxsize=64)
def _ramps(size: int) -> tuple[Ints, Ints, Floats]:
    """Falls that are level before and after: their starts, lengths and centred unit vectors, (falls, size)."""
    places = np.unique(np.linspace(0, size - 2, min(size - 1, _PLACES_OF_A_FALL)).round().astype(np.int64))
    starts, lengths = np.array([(start, length) for start in places for length in _lengths(int(size - 1 - start))]).T
    ramps = -((np.arange(size) - starts[:, None]) / lengths[:, None]).clip(0, 1)
    ramps -= ramps.mean(axis=1, keepdims=True)
    return starts, lengths, ramps / np.linalg.norm(ramps, axis=1, keepdims=True)
