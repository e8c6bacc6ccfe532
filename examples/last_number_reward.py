"""A reward function for a model too small to follow a format, such as GSM8K's `#### 42`."""

import re

NUMBER = re.compile(r"(-?\d+(?:\.\d+)?)(?:\s*/\s*(\d+(?:\.\d+)?))?")


def compute_score(solution_str, ground_truth, **_):
    """1 if the last number in the response is the ground truth. A fraction is one number: 13/3 is not 3."""
    numbers = NUMBER.findall(solution_str.replace(",", ""))
    if not numbers:
        return 0.0
    numerator, denominator = numbers[-1]
    divisor = float(denominator or 1)
    return float(divisor != 0 and float(numerator) / divisor == float(ground_truth))
