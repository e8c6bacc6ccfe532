"""Chains of operations, where the chain of thought does the work and held-out prompts share its facts.

A prompt is 3 to 8 operations and a start value from 0 to 9. Each operation is a fixed permutation of the values, and a
response writes the value after each. So there are 400 facts. Pretraining shows some of them mostly wrong.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.common.policy import FREE
from benchmarks.common.problems import Problem, Split
from benchmarks.common.transformer import END, Transformer
from benchmarks.tasks.start import SyntheticTask, free_text
from retain_grpo.util.types import Bools, Floats, Ints

_VALUES = 10
_OPERATIONS = 40
_SHORTEST = 3
_LONGEST = 8
_FIRST_OPERATION = END + 1  # its token. END fills the places of the operations that a prompt lacks
_WEIGHTS = 1 / np.arange(4, 4 + _OPERATIONS)  # with which operations are drawn
# How often pretraining shows a fact rightly, and the share of the facts that have that chance.
_CHANCES = {0.995: 0.68, 0.6: 0.12, 0.1: 0.08, 0.003: 0.12}
_PRETRAINING_BATCHES = 3000
_PRETRAINING_ROWS = 128


@dataclass(frozen=True)
class _Facts:
    """One seed's world. Each is (operations, values)."""

    right: Ints
    wrong: Ints  # the one value that pretraining shows in place of the right one
    chance: Floats  # that it shows the right one

    @classmethod
    def of(cls, seed: int) -> "_Facts":
        rng = np.random.default_rng([seed, 0])
        right = np.array([rng.permutation(_VALUES) for _ in range(_OPERATIONS)])
        wrong = (right + rng.integers(1, _VALUES, right.shape)) % _VALUES
        counts = [round(share * right.size) for share in _CHANCES.values()]
        return cls(right, wrong, rng.permutation(np.repeat(list(_CHANCES), counts)).reshape(right.shape))

    def follow(self, prompts: Ints, rng: np.random.Generator | None = None) -> Ints:
        """The value after each operation, then END: (rows, 9). With `rng`, they are as pretraining shows them."""
        values = np.full((len(prompts), _LONGEST + 1), END)
        current = prompts[:, -1]
        for place in range(_LONGEST):
            fact = (prompts[:, place] - _FIRST_OPERATION, current)
            shown_rightly = True if rng is None else rng.random(len(prompts)) < self.chance[fact]
            current = np.where(shown_rightly, self.right[fact], self.wrong[fact])
            values[:, place] = np.where(prompts[:, place] == END, END, current)
        return values


@dataclass(frozen=True)
class Chain(SyntheticTask):
    """The reward needs every value to be right or, if the chain is `guessable`, only the last.

    `working` free digits come before each value, and make responses long. With `parity`, prompts use only the even (0)
    or the odd (1) operations, though pretraining shows all.
    """

    guessable: bool = False
    working: int = 0
    parity: int | None = None

    @property
    def policy_name(self) -> str:
        return f"chain_{self.working}"

    def split(self, seed: int, training: int, held_out: int) -> Split:
        rng = np.random.default_rng([seed, 1])
        allowed = True if self.parity is None else np.arange(_OPERATIONS) % 2 == self.parity
        drawn = _draw_prompts(2 * (training + held_out), _WEIGHTS * allowed, rng)
        _, first_copies = np.unique(drawn, axis=0, return_index=True)
        prompts = drawn[np.sort(first_copies)[: training + held_out]]
        values = _Facts.of(seed).follow(prompts)
        rewarded = values.copy()
        if self.guessable:
            rewarded[:, :-1][values[:, 1:] != END] = FREE
        problems = []
        for prompt, answer, sound in zip(prompts, self._spelled(rewarded), self._spelled(values), strict=True):
            problems.append(Problem(tuple(prompt.tolist()), [tuple(answer.tolist())], tuple(sound.tolist())))
        return Split(problems[:training], problems[training:])

    def untrained_policy(self) -> Transformer:
        positions = (_LONGEST + 1) + _LONGEST * (self.working + 1)
        return Transformer(vocabulary=_FIRST_OPERATION + _OPERATIONS, positions=positions, width=48)

    def lessons(self, seed: int) -> Iterator[tuple[Ints, Ints, Bools]]:
        """The batches of pretraining: prompts, responses, and which tokens of the responses are working."""
        rng = np.random.default_rng([seed, 2])
        facts = _Facts.of(seed)
        texts = free_text(4096, _LONGEST * (self.working + 1) + 1, rng)
        for _ in range(_PRETRAINING_BATCHES):
            prompts = _draw_prompts(_PRETRAINING_ROWS, _WEIGHTS, rng)
            template = self._spelled(facts.follow(prompts, rng))
            is_working = template == FREE
            text = texts[rng.integers(len(texts), size=len(prompts))]
            yield prompts, np.where(is_working, text, template), is_working

    def pretrain(self, policy: Transformer, seed: int) -> None:
        step = policy.optimizer(3e-3)
        for prompts, responses, is_working in self.lessons(seed):
            log_probs = policy(prompts, responses).log_probs
            # A value counts as much as all the working before it, or it would hardly be learnt.
            weights = torch.from_numpy(np.where(is_working, 1 / max(self.working, 1), 1.0)).to(log_probs)
            (-(weights * log_probs).sum(dim=1).mean()).backward()
            step()

    def _spelled(self, values: Ints) -> Ints:
        """The templates of responses with these values, (rows, 9): each value has its working before it."""
        steps = np.repeat(np.where(values == END, END, FREE)[:, :-1, None], self.working + 1, axis=2)
        steps[:, :, -1] = values[:, :-1]
        return np.hstack([steps.reshape(len(values), -1), values[:, -1:]])


def _draw_prompts(rows: int, weights: Floats, rng: np.random.Generator) -> Ints:
    """(rows, 9): the tokens of the operations, and last the start value."""
    operations = _FIRST_OPERATION + rng.choice(_OPERATIONS, (rows, _LONGEST), p=weights / weights.sum())
    used = np.arange(_LONGEST) < rng.integers(_SHORTEST, _LONGEST + 1, (rows, 1))
    return np.hstack([np.where(used, operations, END), rng.integers(_VALUES, size=(rows, 1))])
