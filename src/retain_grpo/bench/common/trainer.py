"""One run's policy, rollout budget and measurements. A method can only roll out, score and train."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from retain_grpo.bench.common.decoder import Decoder
from retain_grpo.bench.common.results import DEFAULT_N
from retain_grpo.bench.common.transformer import response_mask
from retain_grpo.bench.retention.pretraining import Start
from retain_grpo.bench.retention.tasks import TRAINING_PROMPTS
from retain_grpo.util.types import Bools, Floats, Ints

STEP_ROLLOUTS = 256
EPOCH_ROLLOUTS = TRAINING_PROMPTS * DEFAULT_N  # whatever a run's n, so that budgets are equal
MASTERED_AT = 0.9
LAPSED_AT = 0.5


class BudgetSpent(Exception):
    """The run has had all its rollouts."""


@dataclass(frozen=True)
class Rollouts:
    problem: Ints  # (rows,), positions in the training set
    responses: Ints  # (rows, response length)
    rewards: Floats  # (rows,)
    log_probs: Floats  # (rows, response length), under the policy that sampled them

    def __len__(self) -> int:
        return len(self.problem)

    def __getitem__(self, rows: slice | Ints | Bools) -> "Rollouts":
        return Rollouts(self.problem[rows], self.responses[rows], self.rewards[rows], self.log_probs[rows])

    @classmethod
    def join(cls, parts: Sequence["Rollouts"]) -> "Rollouts":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True)
class Snapshot:
    """Where a run stood at the start of an epoch, or at its end."""

    rollouts: int
    trained_tokens: int
    seconds: float  # of CPU time, without the time that measuring took
    available: int  # how many problems were in the training data
    pass_rates: Floats  # (TRAINING_PROMPTS,)


class Arena:
    """A step has `STEP_ROLLOUTS` rollouts: `n` for each of `batch_prompts` prompts."""

    def __init__(self, start: Start, lr: float, seed: int, epochs: int, n: int = DEFAULT_N) -> None:
        self.policy = copy.deepcopy(start.policy)
        self.data = start.training
        self.n = n
        self.batch_prompts = STEP_ROLLOUTS // n
        self.rng = np.random.default_rng([seed, 1])
        self.rollouts = 0
        self.trained_tokens = 0  # of the responses that went through a backward pass
        self.tokens_with_advantage = 0
        self.snapshots: list[Snapshot] = []
        self._held_out = start.held_out
        self._budget = epochs * EPOCH_ROLLOUTS
        self._optimizer = torch.optim.Adam(self.policy.parameters(), lr=lr, fused=True)
        self._early = sum(not problem.late for problem in self.data.problems)
        self._clock_start = time.process_time()

    @property
    def available(self) -> int:
        """How many training problems may be used now."""
        return self._early if self.rollouts < self._budget // 2 else TRAINING_PROMPTS

    def roll_out(self, problems: Ints, samples: int | Ints | None = None) -> Rollouts:
        """`samples` responses to each problem, or else `n`, side by side. The run's last batch may be cut short."""
        if self.rollouts >= len(self.snapshots) * EPOCH_ROLLOUTS:
            self._take_snapshot()
        problem = np.repeat(problems, self.n if samples is None else samples)[: self._budget - self.rollouts]
        if not len(problem):
            raise BudgetSpent
        self.rollouts += len(problem)
        prompts = self.data.prompts[problem]
        drawn = Decoder(self.policy, prompts).sample(self.data.response_length, self.rng)
        return Rollouts(problem, drawn.tokens, self.data.rewards(prompts, drawn.tokens), drawn.log_probs)

    @torch.inference_mode()
    def score(self, prompts: Ints, responses: Ints) -> Floats:
        """The log-probability that the policy gives each token now, (rows, response length)."""
        return self.policy.log_probs(prompts, responses).double().numpy()

    def train(self, problem: Ints, responses: Ints, advantages: Floats, skip: bool = True) -> None:
        """One on-policy Adam step on the summed loss over `STEP_ROLLOUTS`, however many rows there are.

        `advantages` is (rows,), or (rows, response length) to give each token its own. With `skip`, rows that have
        none are left out of the pass, which saves time and leaves the gradient as it is.
        """
        per_token = advantages.reshape(len(problem), -1) * response_mask(responses)
        rows = np.flatnonzero(per_token.any(axis=1)) if skip else np.arange(len(problem))
        self.trained_tokens += int(response_mask(responses[rows]).sum())
        self.tokens_with_advantage += int(np.count_nonzero(per_token))
        self._optimizer.zero_grad(set_to_none=False)
        if len(rows):
            log_probs = self.policy.log_probs(self.data.prompts[problem[rows]], responses[rows])
            (-(torch.from_numpy(per_token[rows] / STEP_ROLLOUTS).float() * log_probs).sum()).backward()
        self._optimizer.step()

    def _take_snapshot(self) -> None:
        seconds = time.process_time() - self._clock_start
        pass_rates = self.data.pass_rates(self.policy)
        self.snapshots.append(Snapshot(self.rollouts, self.trained_tokens, seconds, self.available, pass_rates))
        self._clock_start = time.process_time() - seconds

    def measurements(self) -> dict[str, Any]:
        """The figures of a finished run, as they stand in a results file."""
        rates = np.array([snapshot.pass_rates for snapshot in self.snapshots])
        in_training = np.array([np.arange(TRAINING_PROMPTS) < snapshot.available for snapshot in self.snapshots])
        mastered = np.logical_or.accumulate((rates >= MASTERED_AT) & in_training)
        fallen = mastered & (rates <= LAPSED_AT)
        curves = {
            "rollouts": [snapshot.rollouts for snapshot in self.snapshots],
            "trained_tokens": [snapshot.trained_tokens for snapshot in self.snapshots],
            "seconds": [round(snapshot.seconds, 2) for snapshot in self.snapshots],
            "pass_at_1": rates.mean(axis=1).round(5).tolist(),
            "pass_at_8": (1 - (1 - rates) ** 8).mean(axis=1).round(5).tolist(),
            "mastered": mastered.sum(axis=1).tolist(),
            "lapsed": np.logical_or.accumulate(fallen).sum(axis=1).tolist(),
        }
        return {
            **{name: curve[-1] for name, curve in curves.items()},
            "heldout_pass_at_1": round(float(self._held_out.pass_rates(self.policy).mean()), 5),
            "forgotten": int(fallen[-1].sum()),
            "diversity": round(self.data.diversity(self.policy), 3),
            "entropy": round(self.data.entropy(self.policy), 4),
            "tokens_with_advantage": self.tokens_with_advantage,
            "curves": curves,
        }
