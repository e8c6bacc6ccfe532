"""A reward that gives a known share of the groups no advantage, in the form that verl calls."""

from itertools import count
from typing import Any

TIED = "tied"
_calls = count()


def compute_score(ground_truth: str, **_: Any) -> float:
    """1 for every response to a tied prompt. The other prompts' responses get 0 and 1 in turn."""
    return 1.0 if ground_truth == TIED else float(next(_calls) % 2)
