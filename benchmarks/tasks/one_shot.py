"""One-shot arithmetic for a pretrained model. A prompt has one right response, which ends with a line break."""

import operator
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from benchmarks.common.pretrained import STOP
from benchmarks.common.problems import Problem, Split, Tokens

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Task:
    """Questions such as `12 * 7 =`, after one solved example that shows the form of an answer."""

    sign: str
    solve: Callable[[int, int], int]
    operands: range
    example: tuple[int, int]

    def question(self, left: int, right: int) -> str:
        return f"{left} {self.sign} {right} ="

    def answer(self, left: int, right: int) -> str:
        return f" {self.solve(left, right)}{STOP}"


TASKS = {
    "products": Task("*", operator.mul, range(2, 17), example=(2, 3)),
    "sums": Task("+", operator.add, range(11, 100), example=(2, 3)),
    "differences": Task("-", operator.sub, range(11, 100), example=(5, 3)),
}


def draw_split(name: str, tokenizer: Any, training: int, held_out: int, seed: int) -> Split:
    """Distinct problems of the task `name`, each with a positive answer, and never the solved example."""
    task = TASKS[name]
    example = task.question(*task.example) + task.answer(*task.example)
    candidates = [
        operands
        for operands in product(task.operands, repeat=2)
        if task.solve(*operands) > 0 and operands != task.example
    ]

    def encode(text: str) -> Tokens:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    problems = [
        Problem(encode(example + task.question(*operands)), [encode(task.answer(*operands))])
        for operands in random.Random(f"{name} {seed}").sample(candidates, training + held_out)
    ]
    return Split(problems[:training], problems[training:])
