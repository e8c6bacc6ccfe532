"""Tasks small enough to list every right answer, so that a pass rate is a probability, and not a count of samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

import numpy as np

from retain_grpo.bench.common.decoder import Decoder
from retain_grpo.bench.common.transformer import END, Policy, response_mask, row_codes
from retain_grpo.util.types import Floats, Ints

TRAINING_PROMPTS = 512
HELD_OUT_PROMPTS = 1000
FREE_PARTS = 12  # how many a pass rate is averaged over. With few, sampling noise would pass for lapses
_CHUNK_ROWS = 1536
_PLUS = 11
_MINUS = 12


@dataclass(frozen=True)
class Problem:
    prompt: list[int]
    answers: list[list[int]]
    carries: bool  # rare in pretraining, which leaves something for RL to learn
    late: bool = False  # joins the training data halfway through


def _digits(number: int, width: int) -> list[int]:
    return [int(digit) for digit in f"{number:0{width}}"]


def _addition(a: int, b: int) -> Problem:
    return Problem(_digits(a, 2) + _digits(b, 2), [_digits(a + b, 3)], a % 10 + b % 10 > 9)


@cache
def _ways_to_make(total: int) -> list[list[int]]:
    parts = (way for length in (1, 2, 3) for way in product(range(1, 6), repeat=length))
    return [[*way, *[END] * (4 - len(way))] for way in parts if sum(way) == total]


def _many_answers(a: int, b: int) -> Problem:
    """The tens digit of a + b, then any one to three of the digits 1 to 5 that add up to its units digit plus 3."""
    tens, units = _digits((a + b) % 100, 2)
    plain = _addition(a, b)
    return Problem(plain.prompt, [[tens, *way] for way in _ways_to_make(units + 3)], plain.carries)


def _two_phase(a: int, b: int) -> Problem:
    """Sums first, then differences join them. Which pairs are which looks random, and is the same for every seed."""
    operands = _digits(a, 2) + _digits(b, 2)
    if (100 * a + b) * 7919 % 10007 % 2:
        return Problem([_MINUS, *operands], [_digits((a - b) % 100, 3)], a % 10 < b % 10, late=True)
    plain = _addition(a, b)
    return Problem([_PLUS, *operands], plain.answers, plain.carries)


@dataclass(frozen=True)
class Task:
    problem: Callable[[int, int], Problem]  # from two numbers below 100
    # Digits before the answer, which the reward ignores, as it would a chain of thought. A task that has them gives
    # each problem one answer.
    free_tokens: int = 0


TASKS = {
    "addition": Task(_addition),
    "long_addition": Task(_addition, free_tokens=12),
    "many_answers": Task(_many_answers),
    "two_phase": Task(_two_phase),
}


class ProblemSet:
    """`prompts` is (problems, prompt length), `answers` (answers, answer length), and `owner` the problem of each."""

    def __init__(self, problems: list[Problem], free_tokens: int) -> None:
        self.problems = problems
        self.free_tokens = free_tokens
        self.prompts: Ints = np.array([problem.prompt for problem in problems])
        self.answers: Ints = np.array([answer for problem in problems for answer in problem.answers])
        self.owner: Ints = np.repeat(np.arange(len(problems)), [len(problem.answers) for problem in problems])
        self.response_length = free_tokens + self.answers.shape[1]

    @cached_property
    def _right_codes(self) -> Ints:
        return np.sort(row_codes(np.hstack([self.prompts[self.owner], self.answers])))

    def rewards(self, prompts: Ints, responses: Ints) -> Floats:
        """1 for each response that ends in a right answer, else 0."""
        codes = row_codes(np.hstack([prompts, responses[:, self.free_tokens :]]))
        nearest = np.searchsorted(self._right_codes[:-1], codes)
        return (self._right_codes[nearest] == codes).astype(np.float64)

    def pass_rates(self, policy: Policy, free_parts: int = FREE_PARTS) -> Floats:
        """The probability of a right answer, (problems,). With free tokens, its mean over sampled free parts."""
        if not self.free_tokens:
            return np.bincount(self.owner, policy.probability(self.prompts[self.owner], self.answers)).clip(0, 1)
        rng = np.random.default_rng(0)  # the same draws every time, so that a rate moves only if the policy does
        chances = []
        for rows in self._in_chunks(free_parts):
            decoder = Decoder(policy, self.prompts[rows])
            decoder.sample(self.free_tokens, rng)
            chances.append(decoder.probability(self.answers[rows]))
        return np.concatenate(chances).reshape(-1, free_parts).mean(axis=1)

    def entropy(self, policy: Policy) -> float:
        """Nats a token along sampled responses: over the free tokens if there are any, else over the answer."""
        rng = np.random.default_rng(0)
        nats = 0.0
        tokens = 0
        for rows in self._in_chunks(4):
            prompts = self.prompts[rows]
            responses = Decoder(policy, prompts).sample(self.free_tokens or self.response_length, rng).tokens
            nats += policy.entropies(prompts, responses).sum()
            tokens += response_mask(responses).sum()
        return float(nats / tokens)

    def diversity(self, policy: Policy) -> float:
        """The effective number of right answers per prompt: exp of their entropy, given that the answer is right."""
        if len(self.answers) == len(self.problems):
            return 1.0
        chances = policy.probability(self.prompts[self.owner], self.answers) + 1e-300
        shares = chances / np.bincount(self.owner, chances)[self.owner]
        return float(np.exp(np.bincount(self.owner, -shares * np.log(shares))).mean())

    def _in_chunks(self, copies: int) -> list[Ints]:
        """Each problem's position `copies` times over, in chunks that stay in the CPU's cache."""
        rows = np.repeat(np.arange(len(self.problems)), copies)
        return np.split(rows, range(_CHUNK_ROWS, len(rows), _CHUNK_ROWS))
