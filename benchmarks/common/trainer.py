"""The in-process trainer: one run's policy, rollout budget and costs. A method can only roll out, score and train."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import torch

from benchmarks.common.policy import Policy, response_mask
from benchmarks.common.problems import Problem, ProblemSet
from benchmarks.common.recipe import Recipe
from retain_grpo.core.costs import FORWARD_COST, GENERATION_COST, UPDATE_COST
from retain_grpo.core.thinning import AUTO_SHARE, Thinning, start_of_draw
from retain_grpo.util.types import Bools, Floats, Ints


class BudgetSpent(Exception):
    """The run has had all its rollouts."""


@dataclass(frozen=True)
class Rollouts:
    """Sampled responses. The rollouts of one problem stand side by side."""

    problem: Ints  # (rows,), positions in the trainer's problems
    responses: Ints  # (rows, response length)
    rewards: Floats  # (rows,)

    def __len__(self) -> int:
        return len(self.problem)

    def __getitem__(self, rows: slice | Ints | Bools) -> "Rollouts":
        return Rollouts(self.problem[rows], self.responses[rows], self.rewards[rows])

    @classmethod
    def join(cls, parts: Sequence["Rollouts"]) -> "Rollouts":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True)
class AddedRows:
    """Kept responses that join an update, and have no part in its denominator."""

    problem: Ints  # (rows,)
    responses: Ints  # (rows, response length)
    advantages: Floats  # likewise


@dataclass(frozen=True)
class Loss:
    """The settings of verl's actor that shape an update, under verl's names."""

    entropy_coeff: float = 0.0
    kl_loss_coef: float = 0.0  # of the `low_var_kl` loss, with the run's first policy as the reference
    skip_zero_advantage: bool | str = True  # with either of those terms, True acts only beside an `idle_row_share`
    idle_row_share: float | None = None
    thin_below: float = 0.0

    @property
    def thinning(self) -> Thinning:
        """The rule by which rows are trained on."""
        if not self.skip_zero_advantage:
            return Thinning(least_chance=1.0)
        if not (self.entropy_coeff or self.kl_loss_coef):
            return Thinning(self.thin_below)
        share = self.idle_row_share or (AUTO_SHARE if self.skip_zero_advantage == "auto" else 1.0)
        return Thinning(self.thin_below, share)


@dataclass
class Costs:
    """What a run has spent. Tokens are those of prompts and responses, unless the name says otherwise."""

    rollouts: int = 0  # within the budget
    protecting_rollouts: int = 0  # of an earlier stage's prompts, before step 1
    rollout_tokens: int = 0
    replayed_tokens: int = 0  # of the added rows
    trained_tokens: int = 0  # of the rows in a backward pass, whether sampled or added
    scored_tokens: int = 0  # of the extra forward passes
    trained_response_tokens: int = 0
    tokens_with_advantage: int = 0
    advantage: float = 0.0  # its absolute value, summed over all tokens
    replayed_advantage: float = 0.0
    compute: float = 0.0  # in rollouts of stock GRPO, each generated, scored and trained on


@dataclass(frozen=True)
class Snapshot:
    """Where a run stood at one point of its curve."""

    costs: Costs
    seconds: float  # of CPU time, without the time that measuring took
    available: int  # how many problems were in the training data
    pass_rates: dict[str, Floats]  # of each watched set, (its problems,)


class Trainer:
    """Trains `policy` in place on `training`. `earlier` are the problems that the stage before trained on.

    In `problems`, the earlier ones follow the training ones. Every `recipe.curve_every` steps' worth of rollouts, the
    pass rates of the `watched` sets go into `snapshots`, if it `measures_curves`.
    """

    def __init__(
        self,
        policy: Policy,
        recipe: Recipe,
        seed: int,
        training: Sequence[Problem],
        watched: Mapping[str, ProblemSet],
        earlier: Sequence[Problem] = (),
        measures_curves: bool = True,
    ) -> None:
        self.policy = policy
        self.recipe = recipe
        self.problems = ProblemSet([*training, *earlier], policy.end, recipe.response_limit)
        self.earlier: Ints = np.arange(len(training), len(self.problems))
        self.costs = Costs()
        self.snapshots: list[Snapshot] = []
        self.kept: dict[int, Ints] = {}  # a method with a memory shows its responses here, to be measured
        # A stream for each purpose, so that what one method does besides leaves the shared draws as they are.
        streams = np.random.default_rng([seed, len(earlier)]).spawn(4)
        self.rng, self._order_rng, self._sampling_rng, self._protecting_rng = streams
        self._seed = seed
        self._late = sum(problem.late for problem in training)
        self.watched = watched
        self._measures_curves = measures_curves
        self._budget = recipe.steps * recipe.step_rollouts
        self._apply_gradients = policy.optimizer(recipe.lr)
        self._clock_start = time.process_time()

    @property
    def available(self) -> int:
        """How many of the training problems may be used now."""
        waiting = self._late if self.costs.rollouts < self._budget // 2 else 0
        return len(self.problems) - len(self.earlier) - waiting

    def run(self, method: Callable[["Trainer"], None]) -> None:
        """Let a method's endless loop spend the budget."""
        with suppress(BudgetSpent):
            method(self)

    def shuffled(self) -> Iterator[int]:
        """The available training problems, sweep after sweep."""
        while True:
            yield from self._order_rng.permutation(self.available).tolist()

    def roll_out(self, problems: Sequence[int] | Ints, samples: int | Ints | None = None) -> Rollouts:
        """`samples` responses to each problem, or else `n`. The run's last batch may be cut short."""
        left = self._budget - self.costs.rollouts
        between_snapshots = self.recipe.curve_every * self.recipe.step_rollouts
        if self._measures_curves and (not left or self.costs.rollouts >= len(self.snapshots) * between_snapshots):
            self._take_snapshot()
        if not left:
            raise BudgetSpent
        problem = np.repeat(problems, self.recipe.n if samples is None else samples)[:left]
        batch = self._sample(problem, self._sampling_rng)
        self.costs.rollouts += len(batch)
        self.costs.rollout_tokens += self.problems.tokens(batch.problem, batch.responses)
        return batch

    def roll_out_earlier(self, samples: int) -> Iterator[Rollouts]:
        """So many responses to each problem of the stage before, a batch at a time, outside the budget."""
        problem = np.repeat(self.earlier, samples)
        self.costs.protecting_rollouts += len(problem)
        for start in range(0, len(problem), self.recipe.step_rollouts):
            yield self._sample(problem[start : start + self.recipe.step_rollouts], self._protecting_rng)

    def groups_of(self, batch: Rollouts) -> Ints:
        """The group of each row of a batch that has `n` rollouts a prompt, numbered from 0."""
        return np.arange(len(batch)) // self.recipe.n

    def score(self, problem: Ints, responses: Ints, policy: Policy | None = None) -> Floats:
        """Each token's log-probability under the policy in training, or another: (rows, response length)."""
        self.costs.scored_tokens += self.problems.tokens(problem, responses)
        self.costs.compute += FORWARD_COST * len(problem)
        return (policy or self.policy).score(self.problems.prompts[problem], responses)

    def train(
        self, batch: Rollouts, advantages: Floats, added: AddedRows | None = None, loss: Loss | None = None
    ) -> None:
        """One optimiser step, with the gradient of verl's token-mean loss on one mini-batch, where nothing clips.

        `advantages` is (rows,), or (rows, response length) to give each token its own.
        """
        loss = loss or Loss()
        mask = response_mask(batch.responses, self.policy.end)
        per_token = advantages.reshape(len(batch), -1) * mask
        sizes = np.abs(per_token).sum(axis=1) / mask.sum(axis=1)
        weights = loss.thinning.weights(sizes, start_of_draw(self._seed, self.costs.rollouts))
        staying = np.flatnonzero(weights)
        batch = batch[staying]
        per_token = per_token[staying] * weights[staying, None]
        added = added or AddedRows(batch.problem[:0], batch.responses[:0], per_token[:0])
        rows = AddedRows(
            np.concatenate([batch.problem, added.problem]),
            np.vstack([batch.responses, added.responses]),
            np.vstack([per_token, added.advantages]),
        )
        self._count_update(rows, added)
        if len(rows.problem):
            (self._summed_loss(rows, batch, weights[staying], loss) / mask.sum()).backward()
        self._apply_gradients()

    def _summed_loss(self, rows: AddedRows, sampled: Rollouts, weights: Floats, loss: Loss) -> torch.Tensor:
        """`rows` begin with the `sampled` ones, whose KL and entropy terms have `weights`, (sampled rows,).

        The KL loss leaves the other rows alone, as it does in a real run.
        """
        scores = self.policy(self.problems.prompts[rows.problem], rows.responses, with_entropies=loss.entropy_coeff > 0)
        total = -(torch.from_numpy(rows.advantages).to(scores.log_probs, non_blocking=True) * scores.log_probs).sum()
        row_weights = torch.from_numpy(np.append(weights, np.ones(len(rows.problem) - len(sampled)))).to(total)
        if scores.entropies is not None:
            total = total - loss.entropy_coeff * row_weights @ scores.entropies.sum(dim=1)
        if loss.kl_loss_coef:
            reference = self.score(sampled.problem, sampled.responses, self._reference)
            gap = (torch.from_numpy(reference).to(total) - scores.log_probs[: len(sampled)]).clamp(-20, 20)
            divergences = (gap.exp() - gap - 1).clamp(max=10).sum(dim=1)
            total = total + loss.kl_loss_coef * row_weights[: len(sampled)] @ divergences
        return total

    @cached_property
    def _reference(self) -> Policy:
        """The first policy: a KL loss first asks for this before any update."""
        return copy.deepcopy(self.policy)

    def _count_update(self, rows: AddedRows, added: AddedRows) -> None:
        costs = self.costs
        costs.trained_tokens += self.problems.tokens(rows.problem, rows.responses)
        costs.replayed_tokens += self.problems.tokens(added.problem, added.responses)
        costs.trained_response_tokens += int(response_mask(rows.responses, self.policy.end).sum())
        costs.tokens_with_advantage += int(np.count_nonzero(rows.advantages))
        costs.advantage += float(np.abs(rows.advantages).sum())
        costs.replayed_advantage += float(np.abs(added.advantages).sum())
        # verl scores a sampled row before it trains on it. An added row was counted when its method scored it.
        costs.compute += UPDATE_COST * len(rows.problem) + FORWARD_COST * (len(rows.problem) - len(added.problem))

    def _sample(self, problem: Ints, rng: np.random.Generator) -> Rollouts:
        self.costs.compute += GENERATION_COST * len(problem)
        responses = self.problems.sample(self.policy, problem, rng)
        return Rollouts(problem, responses, self.problems.rewards(problem, responses))

    def _take_snapshot(self) -> None:
        seconds = time.process_time() - self._clock_start
        pass_rates = {name: problems.pass_rates(self.policy) for name, problems in self.watched.items()}
        self.snapshots.append(Snapshot(replace(self.costs), seconds, self.available, pass_rates))
        self._clock_start = time.process_time() - seconds
