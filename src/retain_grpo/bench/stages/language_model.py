"""A causal language model that samples, scores and learns on prefix trees, which makes short rows cheap on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim.adamw import adamw
from transformers import DynamicCache

from retain_grpo.bench.stages.tasks import Problem, Tokens
from retain_grpo.bench.stages.tree import PrefixTree
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Floats

# Attention over a tree costs the square of its size, so long lists are scored in parts.
_ROWS_PER_PASS = 64
# verl's defaults for the actor.
_BETAS = (0.9, 0.999)
_WEIGHT_DECAY = 0.01
_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Row:
    prompt: Tokens
    response: Tokens

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.response)


class Policy:
    """Wraps a transformers model. A response ends with the token `stop`.

    Its embeddings are frozen, and so is the lowest `frozen_share` of its layers.
    """

    def __init__(self, model: Any, stop: int, frozen_share: float = 0.0) -> None:
        if not hasattr(model.base_model, "layers"):
            raise RetainError(f"This benchmark needs a model laid out like Llama, which {type(model).__name__} is not.")
        self.model = model.eval()
        self.stop = stop
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
        layers = model.base_model.layers
        layers[: round(frozen_share * len(layers))].requires_grad_(False)

    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def sample(self, prompts: Sequence[Tokens], limit: int, rng: np.random.Generator) -> list[Tokens]:
        """One response of at most `limit` tokens for each prompt, at temperature 1 over the whole vocabulary."""
        tree = PrefixTree()
        tips = {row: tree.add(prompt)[-1] for row, prompt in enumerate(prompts)}  # of the unfinished responses
        responses: list[list[int]] = [[] for _ in prompts]
        cache = DynamicCache()
        states = torch.empty(0, self.model.config.hidden_size, dtype=self.model.dtype)
        # Drawn up front, so that one seed gives every method the same luck.
        for draws in rng.random((limit, len(prompts))):
            if not tips:
                break
            if len(tree) > len(states):
                states = torch.cat([states, self._states(tree, len(states), cache)])
            nodes, node_of_row = np.unique(list(tips.values()), return_inverse=True)
            cumulative = self._logits(states[nodes]).softmax(dim=-1).cumsum(dim=-1).numpy()
            for row, totals in zip(list(tips), (cumulative[node] for node in node_of_row), strict=True):
                token = int(totals.searchsorted(np.float32(draws[row]) * totals[-1]))
                responses[row].append(token)
                if token == self.stop:
                    del tips[row]
                else:
                    tips[row] = tree.child(tips[row], token)
        return [tuple(response) for response in responses]

    def log_probs(self, rows: Sequence[Row]) -> torch.Tensor:
        """Of every response token, row after row, with a gradient: (response tokens of all rows,)."""
        tree = PrefixTree()
        predictors = []
        for row in rows:
            predictors += tree.add(row.prompt + row.response[:-1])[len(row.prompt) - 1 :]
        nodes, node_of_token = np.unique(predictors, return_inverse=True)
        targets = [token for row in rows for token in row.response]
        return self._logits(self._states(tree)[nodes]).log_softmax(dim=-1)[node_of_token, targets]

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> list[Floats]:
        """The log-probabilities of each row's response, (response tokens,), with no gradient."""
        distinct = sorted(set(rows), key=lambda row: row.prompt + row.response)  # neighbours share the most
        scores = {}
        for start in range(0, len(distinct), _ROWS_PER_PASS):
            part = distinct[start : start + _ROWS_PER_PASS]
            values = self.log_probs(part).double().split([len(row.response) for row in part])
            scores.update({row: value.numpy() for row, value in zip(part, values, strict=True)})
        return [scores[row] for row in rows]

    def pass_rates(self, problems: Sequence[Problem]) -> Floats:
        """The probability that a rollout of each problem is right, with no sampling: (problems,)."""
        scores = self.score([Row(problem.prompt, problem.answer) for problem in problems])
        return np.exp([score.sum() for score in scores])

    def recorded_rates(self, problems: Sequence[Problem]) -> list[float]:
        """The pass rates as a results file holds them."""
        return self.pass_rates(problems).round(4).tolist()

    def _states(self, tree: PrefixTree, start: int = 0, cache: Any = None) -> torch.Tensor:
        """The last hidden state of the nodes from `start` on, (nodes, width). `cache` holds the nodes before them."""
        hidden = torch.from_numpy(~tree.visibility()[start:])
        mask = torch.zeros(hidden.shape, dtype=self.model.dtype).masked_fill(hidden, -torch.inf)
        output = self.model.base_model(
            input_ids=torch.tensor([tree.tokens[start:]]),
            position_ids=torch.tensor([tree.depths[start:]]),
            attention_mask=mask[None, None],
            past_key_values=cache,
            use_cache=cache is not None,
        )
        return output.last_hidden_state[0]

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        return self.model.get_output_embeddings()(states).float()


class MasterAdamW:
    """AdamW with gradient clipping, on float32 copies of weights that the model may hold in bfloat16.

    It takes one weight at a time from gradient to rounded result, while that weight is still in the CPU's cache.
    """

    def __init__(self, policy: Policy, lr: float) -> None:
        self._lr = lr
        self._weights = list(policy.trainable().values())
        self._masters = [weight.detach().to(torch.float32, copy=True) for weight in self._weights]
        self._means = [torch.zeros_like(master) for master in self._masters]
        self._squares = [torch.zeros_like(master) for master in self._masters]
        self._steps = [torch.zeros(()) for _ in self._masters]

    @torch.no_grad()
    def step(self) -> None:
        """Apply and clear the gradients. With none, momentum still moves the weights, as it does in verl."""
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._weights]
        norm = sum(float(flat.dot(flat)) for flat in (gradient.flatten().float() for gradient in gradients)) ** 0.5
        scale = min(1.0, _MAX_GRADIENT_NORM / (norm + 1e-6))
        for index, weight in enumerate(self._weights):
            adamw(
                params=[self._masters[index]],
                grads=[gradients[index].float().mul_(scale)],
                exp_avgs=[self._means[index]],
                exp_avg_sqs=[self._squares[index]],
                max_exp_avg_sqs=[],
                state_steps=[self._steps[index]],
                fused=True,
                amsgrad=False,
                beta1=_BETAS[0],
                beta2=_BETAS[1],
                lr=self._lr,
                weight_decay=_WEIGHT_DECAY,
                eps=1e-8,
                maximize=False,
            )
            weight.copy_(self._masters[index])
            weight.grad = None
