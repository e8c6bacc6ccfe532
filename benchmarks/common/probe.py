"""The small fixed run that gives a method of the in-process trainer its fingerprint.

The trainer, the method and the product's core are the real ones. The policy is a table of logits in float64, since a
network in float32 would sample other tokens on another CPU.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import nn

from benchmarks.common.policy import FREE, Policy, Samples, Scores, response_mask
from benchmarks.common.problems import Problem, ProblemSet
from benchmarks.common.recipe import DEFAULT_N, Recipe
from benchmarks.common.stamps import fingerprint_of
from benchmarks.common.trainer import Trainer
from retain_grpo.util.types import Ints

_END = 7  # the tokens below it are digits
_LENGTH = 3
_TRAINING = 32
_EARLIER = 16
_STEP_ROLLOUTS = 64
# Each is the answer of two problems. Only within a smaller source is that common enough for `keep_max_luck` to act.
_REPEATED_ANSWERS = (0, 2, 3, 6)
_RATE = 2.0  # low enough that no method is chaotic, which would blow up the last bits in which CPUs differ
_STEPS = 48  # enough for prompts to be mastered, and to rest more than once


class _Table(Policy):
    """A prompt is its own number. All prompts share a part of their logits, so that learning one harms another."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__()
        self.end = _END
        rng = np.random.default_rng(0)
        logits = rng.normal(size=(len(problems), _LENGTH, _END + 1))
        for of_prompt, problem in zip(logits, problems, strict=True):
            of_prompt[range(_LENGTH), problem.sound] += rng.uniform(0, 7)  # from hopeless to solved
        self.own = nn.Parameter(torch.from_numpy(logits))
        self.shared = nn.Parameter(torch.zeros_like(self.own[0]))

    def forward(self, prompts: Ints, responses: Ints, with_entropies: bool = False) -> Scores:
        distributions = self._distributions(prompts)
        mask = torch.from_numpy(response_mask(responses, _END))
        log_probs = distributions.gather(2, torch.from_numpy(responses)[..., None])[..., 0]
        entropies = -(distributions.exp() * distributions).sum(dim=-1) * mask if with_entropies else None
        return Scores(log_probs * mask, entropies)

    def sample(self, prompts: Ints, template: Ints, rng: np.random.Generator) -> Samples:
        bounds = self._distributions(prompts).exp().cumsum(dim=-1).detach().numpy()[..., :-1]
        drawn = (bounds <= rng.random((*template.shape, 1))).sum(axis=-1)
        tokens = np.where(template == FREE, drawn, template)
        responses = np.where(response_mask(tokens, _END), tokens, _END)
        return Samples(responses, self.score(prompts, responses))

    def optimizer(self, lr: float) -> Callable[[], None]:
        """Plain descent. Adam would hide a change in the scale of the advantages."""

        def step() -> None:
            for weight in self.parameters():
                if weight.grad is not None:
                    weight.data -= lr * weight.grad
            self.zero_grad()

        return step

    def _distributions(self, prompts: Ints) -> torch.Tensor:
        return (self.own[torch.from_numpy(prompts[:, 0])] + self.shared).log_softmax(dim=-1)


def _problems() -> list[Problem]:
    """Answers have two digits. The reward of every third training problem reads only the second."""
    problems = []
    for number, (first, second) in enumerate(product(range(_END), repeat=2)):
        is_guessable = number < _TRAINING and number % 3 == 0
        answer = (FREE if is_guessable else first, second, _END)
        source = "repeating" if second in _REPEATED_ANSWERS else ""
        problems.append(Problem((number,), [answer], sound=(first, second, _END), source=source))
    return problems[: _TRAINING + _EARLIER]


def probe(method: Callable[[Trainer], None], n: int = DEFAULT_N) -> Trainer:
    """The trainer after the run. It has an earlier stage, and watches `training` and `held_out`."""
    problems = _problems()
    training, earlier = problems[:_TRAINING], problems[_TRAINING:]
    recipe = Recipe(_TRAINING, _EARLIER, _STEPS, _STEP_ROLLOUTS // n, lr=_RATE, n=n, curve_every=8)
    watched = {"training": ProblemSet(training, _END), "held_out": ProblemSet(earlier, _END)}
    trainer = Trainer(_Table(problems), recipe, 0, training, watched, earlier)
    trainer.run(method)
    return trainer


def fingerprint_of_run(trainer: Trainer, with_costs: bool = True) -> float:
    """Of what a probe learnt and, for results that report it, what that cost."""
    costs = [trainer.costs.compute, trainer.costs.trained_tokens, trainer.costs.scored_tokens] if with_costs else []
    weights = [weight.detach().numpy() for weight in trainer.policy.parameters()]
    pass_rates = trainer.snapshots[-1].pass_rates["training"]
    return fingerprint_of(*weights, pass_rates, costs)
