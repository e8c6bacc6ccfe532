"""Running sums for a pretrained model: a response shows about 25 tokens of working, and all of it must be right."""

import random
from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from pathlib import Path

import torch

from benchmarks.common.policy import Policy
from benchmarks.common.pretrained import STOP, load_policy, load_tokenizer
from benchmarks.common.problems import Problem, Split
from benchmarks.tasks.one_shot import SMOL

_TERMS = range(2, 10)
_EXAMPLES = ((4, 1, 6, 2), (7, 5, 3, 9), (2, 8, 4, 5))


def question(terms: Sequence[int]) -> str:
    """Such as `4+1+6+2:`."""
    return "+".join(map(str, terms)) + ":"


def working(terms: Sequence[int]) -> str:
    """Such as ` 4+1=5, 5+6=11, 11+2=13`, and a line break."""
    steps = [f" {before}+{after - before}={after}" for before, after in pairwise(accumulate(terms))]
    return ",".join(steps) + STOP


class RunningSums:
    """Sums of four digits for SmolLM2, after three solved examples. A prompt has one right response."""

    def split(self, seed: int, training: int, held_out: int) -> Split:
        """So many distinct problems to train on, and to hold out."""
        tokenizer = load_tokenizer(SMOL)
        examples = "".join(question(terms) + working(terms) for terms in _EXAMPLES)
        candidates = [terms for terms in product(_TERMS, repeat=4) if terms not in _EXAMPLES]
        problems = []
        for terms in random.Random(seed).sample(candidates, training + held_out):
            prompt = tokenizer.encode(examples + question(terms), add_special_tokens=False)
            answer = tokenizer.encode(working(terms), add_special_tokens=False)
            problems.append(Problem(tuple(prompt), [tuple(answer)]))
        return Split(problems[:training], problems[training:])

    def policy(self, seed: int, device: str, folder: Path) -> Policy:
        """SmolLM2 in float32, whatever the seed."""
        return load_policy(SMOL, torch.float32).to(device)
