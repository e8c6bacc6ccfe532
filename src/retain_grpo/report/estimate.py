"""How many prompts of a set fell by a quarter or more, and what its pass rate lost and gained, as JSON values."""

from collections import Counter
from typing import Any, ClassVar

import numpy as np

from retain_grpo.core.mixture import FEWEST_PROMPTS, Counts, Mixture
from retain_grpo.runs.fallen import fallen_interval
from retain_grpo.runs.prompt_set import PromptSet
from retain_grpo.util.types import Ints


class Estimates:
    """The estimates for a set of prompts, `of_set`, and for any part of it.

    Each prompt's latest visit is compared with its first. That misses what was learnt and lost again, so the middle
    visit takes the place of the first where even the low end of its interval is above the first's estimate. Neither
    depends on a prompt's own rewards, so no lucky visit counts as a level from which it fell.
    """

    NONE: ClassVar[dict[str, Any]] = dict.fromkeys(
        (
            *("estimated_among", "estimated_since", "estimated_fallen", "estimated_fallen_interval"),
            *("estimated_cut_off", "points_lost", "points_gained"),
        )
    )

    def __init__(self, prompts: PromptSet) -> None:
        self._prompts = prompts
        self._since = "first"
        self._known: dict[tuple[str, bytes], dict[str, Any]] = {}  # a set with one source is asked for twice
        trained = np.flatnonzero(prompts.prompts.trained)
        self.of_set = self.of(trained)
        from_first = self.of_set["estimated_fallen"]
        if from_first is None or prompts.length.max() < 3:
            return
        self._since = "middle"
        counts = self._counts(self._revisited(trained), at_best=True)
        may_be_more = Mixture.fit(counts).fallen_share * counts.prompts.sum() > from_first  # spares the interval
        if may_be_more and counts.can_estimate and self.of(trained)["estimated_fallen_interval"][0] > from_first:
            self.of_set = self.of(trained)
        else:
            self._since = "first"

    def of(self, members: Ints) -> dict[str, Any]:
        """The figures of some prompts. With few prompts all are None, and with few rollouts all but the interval."""
        revisited = self._revisited(members)
        if len(revisited) < FEWEST_PROMPTS or self._prompts.doubt:
            return self.NONE
        name = (self._since, revisited.tobytes())
        if name not in self._known:
            self._known[name] = self._figures(revisited)
        return self._known[name]

    def _figures(self, revisited: Ints) -> dict[str, Any]:
        counts = self._counts(revisited, at_best=True)
        fitted = Mixture.fit(counts)
        figures = self.NONE | {
            "estimated_among": len(revisited),
            "estimated_since": self._since,
            "estimated_fallen_interval": list(fallen_interval(counts, fitted)),
        }
        if not counts.can_estimate:
            return figures
        as_scored = Mixture.fit(self._counts(revisited, at_best=False))
        return figures | {
            "estimated_fallen": round(len(revisited) * fitted.fallen_share),
            "estimated_cut_off": max(0, round(len(revisited) * (as_scored.fallen_share - fitted.fallen_share))),
            "points_lost": round(as_scored.points_lost, 2),
            "points_gained": round(as_scored.points_gained, 2),
        }

    def _revisited(self, members: Ints) -> Ints:
        return members[self._prompts.length[members] > 1]

    def _counts(self, revisited: Ints, at_best: bool) -> Counts:
        """The prompts' two visits. With `at_best`, the latest one's rollouts that were cut off count as right."""
        visits = self._prompts.visits
        first = self._prompts.first[revisited]
        later_visits = self._prompts.length[revisited] - 1
        before = visits.iloc[first + (later_visits // 2 if self._since == "middle" else 0)]
        after = visits.iloc[first + later_visits]
        right_after = after.successes + (after.get("cut_off", 0) if at_best else 0)
        columns = (before["count"], before.successes, after["count"], right_after)
        return Counts.of(Counter(zip(*(column.tolist() for column in columns), strict=True)))
