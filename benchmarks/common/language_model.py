"""A pretrained language model as a policy. It works on prefix trees, which makes short rows cheap on a CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim.adamw import adamw
from transformers import DynamicCache

from benchmarks.common.policy import FREE, PAD, Policy, Samples, Scores, response_mask
from benchmarks.common.tree import PrefixTree
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Ints

# verl's defaults for the actor.
_BETAS = (0.9, 0.999)
_WEIGHT_DECAY = 0.01
_MAX_GRADIENT_NORM = 1.0


class LanguageModel(Policy):
    """Wraps a transformers model. Its embeddings are frozen, and so is the lowest `frozen_share` of its layers."""

    def __init__(self, model: Any, end: int, frozen_share: float = 0.0) -> None:
        super().__init__()
        if not hasattr(model.base_model, "layers"):
            raise RetainError(f"This benchmark needs a model laid out like Llama, which {type(model).__name__} is not.")
        self.model = model.eval()
        self.end = end
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
        layers = model.base_model.layers
        layers[: round(frozen_share * len(layers))].requires_grad_(False)

    @torch.no_grad()
    def sample(self, prompts: Ints, template: Ints, rng: np.random.Generator) -> Samples:
        tree = PrefixTree()
        tips = {row: tree.add(prompt[prompt != PAD].tolist())[-1] for row, prompt in enumerate(prompts)}  # unfinished
        drawn = Samples(np.full(template.shape, self.end), np.zeros(template.shape))
        cache = DynamicCache()
        states = self._states(tree, 0, cache)
        # Drawn up front, so that one seed gives every method the same luck.
        for place, draws in enumerate(rng.random(template.T.shape, dtype=np.float32)):
            if len(tree) > len(states):
                states = torch.cat([states, self._states(tree, len(states), cache)])
            nodes, node_of_row = np.unique(list(tips.values()), return_inverse=True)
            log_probs = self._distributions(states[nodes]).cpu()
            cumulative = log_probs.exp().cumsum(dim=-1).numpy()
            for row, node in zip(list(tips), node_of_row, strict=True):
                token = int(template[row, place])
                if token == FREE:
                    token = int(cumulative[node].searchsorted(draws[row] * cumulative[node, -1]))
                drawn.tokens[row, place] = token
                drawn.log_probs[row, place] = log_probs[node, token]
                if token == self.end:
                    del tips[row]
                else:
                    tips[row] = tree.child(tips[row], token)
            if not tips:
                break
        return drawn

    def forward(self, prompts: Ints, responses: Ints, with_entropies: bool = False) -> Scores:
        mask = response_mask(responses, self.end)
        tree = PrefixTree()
        predictors = np.zeros(responses.shape, dtype=np.int64)  # the node whose state predicts each token
        for row, length in enumerate(mask.sum(axis=1)):
            sequence = [*prompts[row, prompts[row] != PAD].tolist(), *responses[row, : length - 1].tolist()]
            predictors[row, :length] = tree.add(sequence)[-length:]
        nodes, node_of_token = np.unique(predictors, return_inverse=True)
        places = node_of_token.reshape(responses.shape)
        distributions = self._distributions(self._states(tree)[nodes])
        counted = torch.from_numpy(mask).to(distributions)
        entropies = -(distributions.exp() * distributions).sum(dim=-1)[places] * counted if with_entropies else None
        return Scores(distributions[places, responses] * counted, entropies)

    def optimizer(self, lr: float) -> Callable[[], None]:
        return MasterAdamW(self, lr).step

    def _states(self, tree: PrefixTree, start: int = 0, cache: Any = None) -> torch.Tensor:
        """The last hidden state of the nodes from `start` on, (nodes, width). `cache` holds the nodes before them."""
        device = self.model.device
        hidden = torch.from_numpy(~tree.visibility()[start:])
        mask = torch.zeros(hidden.shape, dtype=self.model.dtype).masked_fill(hidden, -torch.inf)
        output = self.model.base_model(
            input_ids=torch.tensor([tree.tokens[start:]], device=device),
            position_ids=torch.tensor([tree.depths[start:]], device=device),
            attention_mask=mask[None, None].to(device),
            past_key_values=cache,
            use_cache=cache is not None,
        )
        return output.last_hidden_state[0]

    def _distributions(self, states: torch.Tensor) -> torch.Tensor:
        """The log-probability of every next token, (states, vocabulary)."""
        return self.model.get_output_embeddings()(states).float().log_softmax(dim=-1)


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
        self._steps = [master.new_zeros(()) for master in self._masters]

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
