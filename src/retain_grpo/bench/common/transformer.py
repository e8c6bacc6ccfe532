"""The retention benchmark's policy: a causal transformer of 18,000 parameters."""

import numpy as np
import torch
from torch import nn

from retain_grpo.util.types import Bools, Floats, Ints

END = 10  # tokens 0 to 9 are digits
OUTPUTS = 11
VOCABULARY = 13  # two more for operators, which only prompts use
WIDTH = 32
HEADS = 2
_POSITIONS = 12  # enough for a prompt and its answer


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        rows, length, _ = hidden.shape
        query, key, value = self.project(hidden).view(rows, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class Policy(nn.Module):
    """Prompts are (rows, prompt length). Responses are (rows, response length), filled with END after the first."""

    def __init__(self, free_tokens: int = 0) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(_POSITIONS + free_tokens, WIDTH))
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, OUTPUTS))

    def forward(self, sequences: Ints) -> torch.Tensor:
        return self.layers(self.tokens(torch.from_numpy(sequences)) + self.positions[: sequences.shape[1]])

    def distributions(self, prompts: Ints, responses: Ints) -> torch.Tensor:
        """The log-probability of every token at each place of the responses, (rows, response length, OUTPUTS)."""
        return self(np.hstack([prompts, responses[:, :-1]]))[:, prompts.shape[1] - 1 :].log_softmax(dim=-1)

    def log_probs(self, prompts: Ints, responses: Ints) -> torch.Tensor:
        """Of each token of the responses, (rows, response length), and 0 after a response's end."""
        chosen = self.distributions(prompts, responses).gather(2, torch.from_numpy(responses)[..., None])[..., 0]
        return chosen * torch.from_numpy(response_mask(responses))

    @torch.inference_mode()
    def entropies(self, prompts: Ints, responses: Ints) -> Floats:
        """In nats, at each place of the responses, (rows, response length), and 0 after a response's end."""
        log_probs = self.distributions(prompts, responses)
        return -(log_probs.exp() * log_probs).sum(dim=-1).double().numpy() * response_mask(responses)

    @torch.inference_mode()
    def probability(self, prompts: Ints, responses: Ints) -> Floats:
        """Of each whole response, (rows,)."""
        starts = range(0, len(prompts), 512)  # chunks that stay in the CPU's cache
        chunks = [self.log_probs(prompts[at : at + 512], responses[at : at + 512]).sum(dim=1) for at in starts]
        return torch.cat(chunks).double().exp().numpy()


def response_mask(responses: Ints) -> Bools:
    """True up to and including the first END."""
    ends = responses == END
    return ends.cumsum(axis=1) - ends == 0


def row_codes(sequences: Ints) -> Ints:
    """A number for each row of up to 17 tokens, which tells it from every other row."""
    return sequences @ VOCABULARY ** np.arange(sequences.shape[1])
