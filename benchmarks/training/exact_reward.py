"""The reward of the two-stage benchmark, in the form that verl calls."""

from typing import Any


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    """1 for the one right response, whose probability is therefore the prompt's pass rate."""
    return float(solution_str == ground_truth)
