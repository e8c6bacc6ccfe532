"""What every method shares in one stage: the recipe, rollouts, GRPO's advantages, the loss, and the count of costs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from verl.trainer.ppo.core_algos import get_adv_estimator_fn, kl_penalty

from retain_grpo.bench.stages.language_model import MasterAdamW, Policy, Row
from retain_grpo.bench.stages.tasks import Problem
from retain_grpo.util.types import Floats


@dataclass(frozen=True)
class Recipe:
    """The size of each of the two stages."""

    training_prompts: int = 96
    held_out_prompts: int = 64
    steps: int = 24
    batch_prompts: int = 12
    n: int = 8
    lr: float = 3e-5
    frozen_share: float = 0.5  # of the layers, from the bottom up, which then need no backward pass
    response_limit: int = 6  # one more than the longest answer, so that no success hits the limit
    curve_every: int = 6


@dataclass
class Costs:
    """Tokens are those of prompts and responses, row by row, as a trainer that packs no trees would count them."""

    rollouts: int = 0  # of the training steps
    protecting_rollouts: int = 0  # of stage 1's prompts, before step 1
    rollout_tokens: int = 0  # of the training steps
    replayed_tokens: int = 0  # of the rows added to the batch
    trained_tokens: int = 0  # of the rows with a gradient, whether sampled or added
    scored_tokens: int = 0  # of the extra forward passes with no gradient


@dataclass(frozen=True)
class Rollouts:
    """Groups of `n` rollouts, end to end. Every field has one entry for each rollout."""

    keys: list[str]
    rows: list[Row]
    rewards: Floats


@dataclass(frozen=True)
class AddedRow:
    row: Row
    advantages: Floats  # (response tokens,)


@dataclass(frozen=True)
class KlLoss:
    reference: Policy
    coefficient: float


def grpo_advantages(rewards: Floats, n: int) -> Floats:
    """What verl's estimator makes of groups of `n` rewards, end to end: (rollouts,)."""
    scores = torch.from_numpy(rewards).float()[:, None]
    advantages, _ = get_adv_estimator_fn("grpo")(scores, torch.ones_like(scores), np.arange(len(rewards)) // n)
    return advantages[:, 0].double().numpy()


class Stage:
    """Trains `policy` on `problems`, with a fresh optimiser. `earlier` are those that the stage before trained on."""

    def __init__(
        self, policy: Policy, recipe: Recipe, problems: list[Problem], earlier: list[Problem], seed: int
    ) -> None:
        self.policy = policy
        self.recipe = recipe
        self.problems = problems
        self.earlier = earlier
        self.seed = seed
        self.costs = Costs()
        self._optimizer = MasterAdamW(policy, recipe.lr)
        # A stream for each purpose, so that what one method does besides leaves the shared draws as they are.
        self._sampling_rng = np.random.default_rng([seed, len(earlier), 0])
        self._protecting_rng = np.random.default_rng([seed, len(earlier), 1])
        self.next_problems = _epochs(problems, np.random.default_rng([seed, len(earlier), 2]))
        self.next_earlier = _epochs(earlier, np.random.default_rng([seed, len(earlier), 3]))

    def roll_out(self, problems: Sequence[Problem]) -> Rollouts:
        """The rollouts of one step."""
        rollouts = self._sample(problems, self._sampling_rng)
        self.costs.rollouts += len(rollouts.rows)
        self.costs.rollout_tokens += _tokens(rollouts.rows)
        return rollouts

    def roll_out_earlier(self) -> Iterator[Rollouts]:
        """One group for each problem of the stage before, a batch at a time. They are never trained on."""
        size = self.recipe.batch_prompts
        for start in range(0, len(self.earlier), size):
            rollouts = self._sample(self.earlier[start : start + size], self._protecting_rng)
            self.costs.protecting_rollouts += len(rollouts.rows)
            yield rollouts

    def score(self, rows: Sequence[Row], policy: Policy | None = None) -> list[Floats]:
        """Each response's log-probabilities, (response tokens,), under the policy in training or another."""
        self.costs.scored_tokens += _tokens(rows)
        return (policy or self.policy).score(rows)

    def update(self, rollouts: Rollouts, added: Sequence[AddedRow] = (), kl: KlLoss | None = None) -> None:
        """One optimiser step."""
        loss = self.loss(rollouts, added, kl)
        if loss.requires_grad:
            loss.backward()
        self._optimizer.step()

    def loss(self, rollouts: Rollouts, added: Sequence[AddedRow] = (), kl: KlLoss | None = None) -> torch.Tensor:
        """Has the gradient of verl's token-mean loss with one mini-batch, where PPO's ratio is 1 and nothing clips.

        Added rows do not count in the denominator. Rollouts with no advantage are left out, unless `kl` needs them.
        """
        rows = []
        advantages = []
        for row, advantage in zip(rollouts.rows, grpo_advantages(rollouts.rewards, self.recipe.n), strict=True):
            if advantage or kl:
                rows.append(row)
                advantages.append(np.full(len(row.response), advantage))
        rows += [extra.row for extra in added]
        advantages += [extra.advantages for extra in added]
        if not rows:
            return torch.zeros(())
        self.costs.replayed_tokens += _tokens([extra.row for extra in added])
        self.costs.trained_tokens += _tokens(rows)

        log_probs = self.policy.log_probs(rows)
        total = -(_end_to_end(advantages) * log_probs).sum()
        if kl:
            reference = _end_to_end(self.score(rollouts.rows, kl.reference))
            total = total + kl.coefficient * kl_penalty(log_probs[: len(reference)], reference, "low_var_kl").sum()
        return total / sum(len(row.response) for row in rollouts.rows)

    def _sample(self, problems: Sequence[Problem], rng: np.random.Generator) -> Rollouts:
        asked = [problem for problem in problems for _ in range(self.recipe.n)]
        responses = self.policy.sample([problem.prompt for problem in asked], self.recipe.response_limit, rng)
        answered = list(zip(asked, responses, strict=True))
        return Rollouts(
            keys=[problem.key for problem in asked],
            rows=[Row(problem.prompt, response) for problem, response in answered],
            rewards=np.array([float(response == problem.answer) for problem, response in answered]),
        )


def _epochs(problems: list[Problem], rng: np.random.Generator) -> Iterator[Problem]:
    while problems:
        yield from (problems[position] for position in rng.permutation(len(problems)))


def _tokens(rows: Sequence[Row]) -> int:
    return sum(row.tokens for row in rows)


def _end_to_end(arrays: Sequence[Floats]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays)).float()
