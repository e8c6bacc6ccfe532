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

# A rarer answer is no guess's: the commonest of GSM8K and of MATH-500 have 3% and 4%, and one digit has 10%. Without
# this bound, large groups would make nearly any answer guessable.
COMMON_SHARE = 0.05


class Answer(NamedTuple):
    """A prompt's data source, ground truth and question. The last two may be anything that is equal where they are."""

    source: str
    truth: Hashable
    question: Hashable


def guess_chances(answers: Mapping[PromptKey, Answer]) -> dict[PromptKey, float]:
    """For each prompt with a common answer, the share of its source's other questions that have the same one.

    Copies of a question count once. A source with one answer for all is left out: that is a placeholder, and its
    rewards come from elsewhere.
    """
    questions = set(answers.values())
    of_answer = Counter((each.source, each.truth) for each in questions)
    of_source = Counter(each.source for each in questions)
    chances = {}
    for key, answer in answers.items():
        alike = of_answer[answer.source, answer.truth] - 1
        others = of_source[answer.source] - 1
        if alike < others and alike / others >= COMMON_SHARE:
            chances[key] = alike / others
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
