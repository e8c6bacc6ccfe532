"""What the in-process trainer needs of a model.

Prompts are (rows, prompt length), padded on the left with PAD. Responses are (rows, response length), and are filled
with the policy's end token after its first occurrence.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from retain_grpo.util.types import Bools, Floats, Ints

PAD = -1
FREE = -1  # in a template: any token may stand here


@dataclass(frozen=True)
class Samples:
    """Sampled responses. Both are (rows, response length), and a log-probability after a response's end is 0."""

    tokens: Ints
    log_probs: Floats


@dataclass(frozen=True)
class Scores:
    """What a forward pass says of each response token. Both are (rows, response length), and 0 after its end."""

    log_probs: torch.Tensor
    entropies: torch.Tensor | None  # in nats; None unless they were asked for


class Policy(nn.Module, ABC):
    """A model that samples responses, scores them and learns. A response ends with the token `end`."""

    end: int

    @abstractmethod
    def sample(self, prompts: Ints, template: Ints, rng: np.random.Generator) -> Samples:
        """One response to each prompt, at temperature 1. It takes the tokens of `template` that are not FREE."""

    @abstractmethod
    def forward(self, prompts: Ints, responses: Ints, with_entropies: bool = False) -> Scores:
        """Score the responses, with a gradient."""

    @abstractmethod
    def optimizer(self, lr: float) -> Callable[[], None]:
        """A fresh optimiser, as a function that applies the gradients and clears them."""

    @torch.inference_mode()
    def score(self, prompts: Ints, responses: Ints) -> Floats:
        """The log-probability of each response token, (rows, response length), with no gradient."""
        return self(prompts, responses).log_probs.double().cpu().numpy()

    @torch.inference_mode()
    def entropies(self, prompts: Ints, responses: Ints) -> Floats:
        """The entropy at each response token, (rows, response length), with no gradient."""
        return self(prompts, responses, with_entropies=True).entropies.double().cpu().numpy()

    def trainable(self) -> dict[str, torch.Tensor]:
        """The weights that training changes, by name."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


def response_mask(responses: Ints, end: int) -> Bools:
    """True up to and including each row's first `end` token."""
    ends = responses == end
    return ends.cumsum(axis=1) - ends == 0
