"""Sums of two numbers below 100, with short answers. Carries are rare in pretraining, which leaves RL a job."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from benchmarks.common.policy import FREE
from benchmarks.common.problems import Problem, ProblemSet, Split, Tokens
from benchmarks.common.transformer import END, Transformer
from benchmarks.tasks.start import SyntheticTask, free_text

_PLUS = END + 1
_MINUS = END + 2
# Of a seed's 10,000 problems, pretraining sees none of the first, and judges itself on the next.
_UNSEEN = 1512
_PROBE = 512
_STARTING_PASS_RATE = 0.4


class _Sum(NamedTuple):
    problem: Problem
    carries: bool


def _digits(number: int, width: int) -> Tokens:
    return tuple(int(digit) for digit in f"{number:0{width}}")


def _addition(a: int, b: int) -> _Sum:
    return _Sum(Problem(_digits(a, 2) + _digits(b, 2), [_digits(a + b, 3)]), a % 10 + b % 10 > 9)


@cache
def _ways_to_make(total: int) -> list[Tokens]:
    parts = (way for length in (1, 2, 3) for way in product(range(1, 6), repeat=length))
    return [(*way, END) for way in parts if sum(way) == total]


def _many_answers(a: int, b: int) -> _Sum:
    """The tens digit of a + b, then any one to three of the digits 1 to 5 that add up to its units digit plus 3."""
    tens, units = _digits((a + b) % 100, 2)
    plain = _addition(a, b)
    return _Sum(replace(plain.problem, answers=[(tens, *way) for way in _ways_to_make(units + 3)]), plain.carries)


def _two_phase(a: int, b: int) -> _Sum:
    """Sums first, then differences join them. Which pairs are which looks random, and is the same for every seed."""
    plain = _addition(a, b)
    if (100 * a + b) * 7919 % 10007 % 2:
        difference = Problem((_MINUS, *plain.problem.prompt), [_digits((a - b) % 100, 3)], late=True)
        return _Sum(difference, a % 10 < b % 10)
    return _Sum(replace(plain.problem, prompt=(_PLUS, *plain.problem.prompt)), plain.carries)


@dataclass(frozen=True)
class Arithmetic(SyntheticTask):
    """`free_tokens` digits come before the answer, and the reward ignores them."""

    name: str
    pose: Callable[[int, int], _Sum]
    free_tokens: int = 0

    @property
    def policy_name(self) -> str:
        return self.name

    def split(self, seed: int, training: int, held_out: int) -> Split:
        unseen = [each.problem for each in self._shuffled(np.random.default_rng(seed))[:_UNSEEN]]
        return Split(sorted(unseen[-training:], key=lambda problem: problem.late), unseen[:held_out])

    def untrained_policy(self) -> Transformer:
        return Transformer(vocabulary=_MINUS + 1, positions=12 + self.free_tokens, width=32)

    def pretrain(self, policy: Transformer, seed: int) -> None:
        """Supervised steps until pass@1 on the probe reaches the starting rate."""
        rng = np.random.default_rng(seed)
        sums = self._shuffled(rng)
        probe = ProblemSet([each.problem for each in sums[_UNSEEN : _UNSEEN + _PROBE]], END, samples=1)
        lessons = sums[_UNSEEN + _PROBE :]
        data = ProblemSet([each.problem for each in lessons], END)
        weights = np.array([(0.1 if each.carries else 1.0) / len(each.problem.answers) for each in lessons])[data.owner]
        step = policy.optimizer(3e-3)
        for _ in range(1000):
            for rows in rng.choice(len(weights), (10, 64), p=weights / weights.sum()):
                responses = data.answers[rows]
                responses[:, : self.free_tokens] = free_text(len(rows), self.free_tokens, rng)
                (-policy(data.prompts[data.owner[rows]], responses).log_probs.sum(dim=1).mean()).backward()
                step()
            if probe.pass_rates(policy).mean() >= _STARTING_PASS_RATE:
                return
        raise RuntimeError(f"Pretraining did not reach pass@1 {_STARTING_PASS_RATE} in 10,000 steps.")

    def _shuffled(self, rng: np.random.Generator) -> list[_Sum]:
        sums = []
        for pair in rng.permutation(10_000).tolist():
            problem, carries = self.pose(*divmod(pair, 100))
            answers = [(FREE,) * self.free_tokens + answer for answer in problem.answers]
            sums.append(_Sum(replace(problem, answers=answers), carries))
        return sums


ARITHMETIC = (
    Arithmetic("addition", _addition),
    Arithmetic("long_addition", _addition, free_tokens=12),
    Arithmetic("many_answers", _many_answers),
    Arithmetic("two_phase", _two_phase),
)
