"""A reward function for a model too small to follow a format, such as GSM8K's `#### 42`."""

import re


def compute_score(solution_str, ground_truth, **_):
    """1 if the last number in the response is the ground truth, which must be a number."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", solution_str.replace(",", ""))
    return float(bool(numbers) and float(numbers[-1]) == float(ground_truth))
