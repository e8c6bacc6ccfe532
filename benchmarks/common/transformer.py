"""The policy of the synthetic tasks: a causal transformer of two layers, which writes digits or a graph's nodes."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import nn

from benchmarks.common.policy import FREE, Policy, Samples, Scores, response_mask
from retain_grpo.util.types import Ints

END = 10  # tokens 0 to 9 are digits, and those above END stand only in prompts
HEAD_WIDTH = 16
_LAYERS = 2


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, hidden: torch.Tensor, start: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Read whole sequences, (rows, tokens, width).

        Returns the states from position `start` on, and the keys and values of all, in the shape of a cache.
        """
        projected = self.project(hidden).unflatten(2, (3, -1, HEAD_WIDTH))
        query, keys, values = projected.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, keys, values, is_causal=True)
        states = self._mixed(hidden[:, start:], attended.transpose(1, 2).flatten(2)[:, start:])
        return states, projected[:, :, 1:].permute(1, 2, 3, 4, 0)

    def extend(self, hidden: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        """Read one more token, (rows, width), whose key and value take the last position of `cache`.

        A cache is (positions, 2, heads, head width, rows). Rows come last, since a CPU is several times quicker along
        them than along a head.
        """
        projected = self.project(hidden).T.contiguous().unflatten(0, (3, -1, HEAD_WIDTH))
        cache[-1] = projected[1:]
        keys, values = cache.unbind(dim=1)
        attention = ((projected[0] * keys).sum(dim=2, keepdim=True) / HEAD_WIDTH**0.5).softmax(dim=0)
        return self._mixed(hidden, (attention * values).sum(dim=0).flatten(0, 1).T)

    def _mixed(self, hidden: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.mix(attended)
        return hidden + self.feed(hidden)


class Transformer(Policy):
    """It reads `vocabulary` different tokens, in sequences of up to `positions`. Its prompts have no padding.

    It writes the tokens up to `end`.
    """

    def __init__(self, vocabulary: int, positions: int, width: int, end: int = END) -> None:
        super().__init__()
        self.end = end
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(positions, width))
        self.blocks = nn.ModuleList(_Block(width) for _ in range(_LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, end + 1))

    def forward(self, prompts: Ints, responses: Ints, with_entropies: bool = False) -> Scores:
        sequences = self._tensor(np.hstack([prompts, responses]))
        mask = self._tensor(response_mask(responses, self.end))
        first = prompts.shape[1]
        hidden, _ = self._read(sequences[:, :-1], start=first - 1)
        distributions = self.head(hidden).log_softmax(dim=-1)
        log_probs = distributions.gather(2, sequences[:, first:, None])[..., 0]
        entropies = -(distributions.exp() * distributions).sum(dim=-1) * mask if with_entropies else None
        return Scores(log_probs * mask, entropies)

    @torch.inference_mode()
    def sample(self, prompts: Ints, template: Ints, rng: np.random.Generator) -> Samples:
        first = prompts.shape[1]
        length = template.shape[1]
        wanted = self._tensor(template)
        draws = self._tensor(rng.random(template.shape, dtype=np.float32))
        hidden, caches = self._read_prompts(prompts, room=length - 1)
        drawn = torch.empty_like(wanted)
        chances = torch.empty_like(draws)
        # The loop runs past each row's end, so that a GPU need not wait for the host at every token.
        for place in range(length):
            if place:
                hidden = self.tokens(drawn[:, place - 1]) + self.positions[first + place - 1]
                for block, cache in zip(self.blocks, caches, strict=True):
                    hidden = cast(_Block, block).extend(hidden, cache[: first + place])
            distribution = self.head(hidden).softmax(dim=-1)
            cumulative = distribution.cumsum(dim=-1)
            sampled = torch.searchsorted(cumulative, draws[:, place, None] * cumulative[:, -1:])[:, 0]
            drawn[:, place] = torch.where(wanted[:, place] == FREE, sampled, wanted[:, place])
            chances[:, place] = distribution.gather(1, drawn[:, place, None])[:, 0]

        log_probs = chances.double().clamp(min=1e-300).log().cpu().numpy()
        responses = drawn.cpu().numpy()
        mask = response_mask(responses, self.end)
        return Samples(np.where(mask, responses, self.end), log_probs * mask)

    def optimizer(self, lr: float) -> Callable[[], None]:
        adam = torch.optim.Adam(self.parameters(), lr=lr, fused=True)

        def step() -> None:
            adam.step()
            adam.zero_grad(set_to_none=False)  # with no gradient, momentum still moves the weights, as in verl

        return step

    def _read(self, tokens: torch.Tensor, start: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The last hidden states from position `start` on, (rows, tokens, width), and each layer's keys and values."""
        hidden = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        of_layers = []
        for block in self.blocks:
            hidden, keys_and_values = block(hidden, start if block is self.blocks[-1] else 0)
            of_layers.append(keys_and_values)
        return hidden, of_layers

    def _read_prompts(self, prompts: Ints, room: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The state after each prompt, (rows, width), and each layer's cache, with `room` for further tokens."""
        is_new = np.append(True, (prompts[1:] != prompts[:-1]).any(axis=1))  # a group's prompt is read once
        reading = self._tensor(is_new.cumsum() - 1)
        hidden, of_layers = self._read(self._tensor(prompts[is_new]), start=prompts.shape[1] - 1)
        caches = []
        for read in of_layers:
            cache = read.new_empty(len(read) + room, *read.shape[1:-1], len(prompts))
            torch.index_select(read.flatten(0, 3).contiguous(), 1, reading, out=cache[: len(read)].flatten(0, 3))
            caches.append(cache)
        return hidden[reading, -1], caches

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.positions.device, non_blocking=True)
