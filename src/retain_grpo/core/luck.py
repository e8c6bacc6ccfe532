"""Tells the successes that guessing could explain from those that it could not.

A wrong chain of thought still ends on some answer, and tends to end on a common one. So an answer's share among the
answers of its source estimates the chance of hitting it by luck: a quarter for a choice of four, and next to nothing
for a long expression.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

from retain_grpo.util.types import PromptKey


class Answer(NamedTuple):
    """A prompt's ground truth, or anything that is equal where that is, and the prompt's data source."""

    source: str
    truth: Hashable


def guess_chances(answers: Mapping[PromptKey, Answer]) -> dict[PromptKey, float]:
    """For each prompt, the share of its source's other prompts that have the same answer. Zeros are left out.

    So is a source with one answer for all: that is a placeholder, and its rewards come from elsewhere.
    """
    of_answer = Counter(answers.values())
    of_source = Counter(answer.source for answer in answers.values())
    chances = {}
    for key, answer in answers.items():
        if 1 < of_answer[answer] < of_source[answer.source]:
            chances[key] = (of_answer[answer] - 1) / (of_source[answer.source] - 1)
    return chances


@lru_cache(maxsize=4096)
def successes_beyond_luck(chance: float, rollouts: int, max_luck: float) -> int:
    """The fewest successes that so many guesses, each right with `chance`, reach with at most the chance `max_luck`.

    It is never more than `rollouts`, so that a perfect group always counts.
    """
    at_least = 1.0
    for successes in range(1, rollouts):
        hits = successes - 1
        at_least -= math.comb(rollouts, hits) * chance**hits * (1 - chance) ** (rollouts - hits)
        if at_least <= max_luck:
            return successes
    return rollouts
