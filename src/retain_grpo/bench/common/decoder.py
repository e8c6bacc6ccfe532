"""Runs the policy one token at a time, with a key-value cache.

At this size torch's cost per call exceeds the arithmetic. So this is numpy, with the rows on the last axis, where
every operation is one long vectorised loop.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from retain_grpo.bench.common.transformer import END, HEADS, WIDTH, Block, Policy, row_codes
from retain_grpo.util.types import Floats, Ints

Columns = NDArray[np.float32]  # the last axis runs over the rows of the batch
_HEAD_WIDTH = WIDTH // HEADS
_AVERAGE = np.full(WIDTH, 1 / WIDTH, dtype=np.float32)


@dataclass(frozen=True)
class Samples:
    """Both are (rows, length). After a response's end, tokens are END and log-probabilities 0."""

    tokens: Ints
    log_probs: Floats


class _Linear:
    """A linear layer, with the layer norm before it if there is one."""

    def __init__(self, linear: nn.Module, norm: nn.Module | None = None) -> None:
        self._weight, bias = (parameter.detach().numpy() for parameter in linear.parameters())
        self._epsilon = None
        if isinstance(norm, nn.LayerNorm):
            self._epsilon = norm.eps
            bias = bias + self._weight @ norm.bias.detach().numpy()
            self._weight = self._weight * norm.weight.detach().numpy()
        self._bias = bias[:, None]

    def __call__(self, inputs: Columns) -> Columns:
        if self._epsilon is not None:
            inputs = inputs - _AVERAGE @ inputs
            inputs *= 1 / np.sqrt(_AVERAGE @ np.square(inputs) + self._epsilon)
        outputs = self._weight @ inputs
        outputs += self._bias
        return outputs


class _CachedBlock:
    def __init__(self, block: Block, positions: int, rows: int) -> None:
        self._project = _Linear(block.project[1], norm=block.project[0])
        self._mix = _Linear(block.mix)
        self._widen = _Linear(block.feed[1], norm=block.feed[0])
        self._narrow = _Linear(block.feed[3])
        self._cache = np.empty((positions, 2, HEADS, _HEAD_WIDTH, rows), dtype=np.float32)  # keys, then values

    def __call__(self, hidden: Columns, position: int) -> Columns:
        """`hidden` is (WIDTH, rows), of the token at `position`."""
        projected = self._project(hidden).reshape(3, HEADS, _HEAD_WIDTH, -1)
        self._cache[position] = projected[1:]
        seen = self._cache[: position + 1]
        scores = np.einsum("phwr,hwr->phr", seen[:, 0], projected[0]) * _HEAD_WIDTH**-0.5
        attention = np.exp(scores - scores.max(axis=0))
        attention /= attention.sum(axis=0)
        hidden = hidden + self._mix(np.einsum("phwr,phr->hwr", seen[:, 1], attention).reshape(WIDTH, -1))
        return hidden + self._narrow(np.maximum(self._widen(hidden), 0))

    def branch(self, parents: Ints, filled: int) -> None:
        """Make each row a copy of its parent, whose first `filled` positions are cached."""
        earlier = self._cache
        self._cache = np.empty((*earlier.shape[:-1], len(parents)), dtype=np.float32)
        self._cache[:filled] = earlier[:filled].take(parents, axis=-1)


class Decoder:
    """Continues `prompts`, (rows, prompt length). Make a new one once the policy has been updated."""

    def __init__(self, policy: Policy, prompts: Ints) -> None:
        # The rows of a group share the work of reading their prompt.
        _, first, copies = np.unique(row_codes(prompts), return_index=True, return_inverse=True)
        self._embeddings = policy.tokens.weight.detach().numpy().T
        self._positions = policy.positions.detach().numpy()[:, :, None]
        blocks = [layer for layer in policy.layers if isinstance(layer, Block)]
        self._blocks = [_CachedBlock(block, len(self._positions), len(first)) for block in blocks]
        self._head = _Linear(policy.layers[-1], norm=policy.layers[-2])
        self._position = 0
        for tokens in prompts[first, :-1].T:
            self._read(tokens)
        for block in self._blocks:
            block.branch(copies, self._position)
        self._latest = prompts[:, -1]  # not read yet

    def sample(self, length: int, rng: np.random.Generator) -> Samples:
        """Draw the next `length` tokens of every row."""
        tokens = []
        log_probs = []
        for _ in range(length):
            distribution = self._next_distribution()
            drawn = (np.exp(distribution[:-1]).cumsum(axis=0) <= rng.random(len(self._latest))).sum(axis=0)
            ended = self._latest == END
            self._latest = np.where(ended, END, drawn)
            tokens.append(self._latest)
            log_probs.append(np.where(ended, 0.0, distribution[drawn, np.arange(len(drawn))]))
        return Samples(np.column_stack(tokens), np.column_stack(log_probs).astype(np.float64))

    def probability(self, digits: Ints) -> Floats:
        """The chance that each row goes on with its `digits`, (rows, length). It is 0 for a row that has ended."""
        chance = (self._latest != END).astype(np.float64)
        for tokens in digits.T:
            chance *= np.exp(self._next_distribution()[tokens, np.arange(len(tokens))])
            self._latest = tokens
        return chance

    def _read(self, tokens: Ints) -> Columns:
        hidden = self._embeddings.take(tokens, axis=1) + self._positions[self._position]
        for block in self._blocks:
            hidden = block(hidden, self._position)
        self._position += 1
        return hidden

    def _next_distribution(self) -> Columns:
        """Log-probabilities, (OUTPUTS, rows)."""
        logits = self._head(self._read(self._latest))
        logits -= logits.max(axis=0)
        return logits - np.log(np.exp(logits).sum(axis=0))
