"""Serves `ema_grpo` and `retain_grpo` through verl's estimator registry."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.baseline import Terms, ema_terms
from retain_grpo.core.groups import in_tied_group
from retain_grpo.core.memory import Observation
from retain_grpo.core.predictor import retain_terms
from retain_grpo.training.config.options import Options
from retain_grpo.training.step.rollouts import RolloutRows
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Floats


def terms_of(options: Options, bank: PromptMemoryBank, observation: Observation) -> Terms | None:
    """The terms of a step's advantages, or None under an estimator that reads no bank. Call it once for each step."""
    if options.uses_retain:
        return retain_terms(bank, observation.rewards, observation.groups)
    if options.uses_ema:
        return ema_terms(bank.settings, observation.rewards, observation.groups)
    return None


def likely_sizes(observation: Observation, terms: Terms | None) -> Floats:
    """The size of the advantage that each rollout will probably get, (observed rollouts,).

    Of another's estimator we can only guess whether it is 0, so any other size is given as 1.
    """
    if terms is not None:
        return np.abs(terms.advantages())
    return np.where(in_tied_group(observation.rewards, observation.groups), 0.0, 1.0)


def refuse_without_a_bank(**_: Any) -> NoReturn:
    """What the registry holds for these estimators, except while one of our trainers computes advantages."""
    raise RetainError(
        "ema_grpo or retain_grpo was called by a trainer that keeps no bank. Use verl.trainer.main_ppo or "
        "RetainTrainerMixin; in a loop of your own, call retain_grpo.ema_advantages or retain_advantages."
    )


@dataclass(frozen=True)
class BankEstimator:
    """The estimator `name`, for one batch. verl hands it no prompt keys, so the bank's part is worked out before."""

    name: str
    terms: Terms
    rows: RolloutRows

    def __call__(
        self, token_level_rewards: torch.Tensor, response_mask: torch.Tensor, config: Any = None, **_: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the advantages and the returns, as verl's estimators do. All tensors are (rows, response width)."""
        last_rows = [rows[-1] for rows in self.rows]
        penalties = np.zeros(len(self.terms.reward))  # groups that verl dropped follow those of the batch
        if config is not None and config.get("use_kl_in_reward"):
            penalised = token_level_rewards.sum(dim=-1, dtype=torch.float64).cpu().numpy()[last_rows]
            penalties[: len(last_rows)] = self.terms.reward[: len(last_rows)] - penalised
        per_rollout = self.terms.advantages(penalties)
        per_row = np.zeros(len(response_mask))  # padding belongs to no rollout
        row_numbers = [row for rows in self.rows for row in rows]
        rows_of_each = [len(rows) for rows in self.rows]
        per_row[row_numbers] = per_rollout[: len(self.rows)].repeat(rows_of_each)
        # In place: multiplying by an integer mask would allocate a tensor of this size twice.
        advantages = response_mask.to(token_level_rewards.dtype, copy=True)
        advantages.mul_(torch.from_numpy(per_row).to(advantages)[:, None])
        return advantages, advantages

    @contextmanager
    def registered(self) -> Iterator[None]:
        """Be verl's estimator of this name for as long as the block runs."""
        from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY

        ADV_ESTIMATOR_REGISTRY[self.name] = self
        try:
            yield
        finally:
            ADV_ESTIMATOR_REGISTRY[self.name] = refuse_without_a_bank
