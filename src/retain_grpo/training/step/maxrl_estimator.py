"""Serves `algorithm.adv_estimator=maxrl`, which verl lacks."""

from typing import Any

import numpy as np
import torch

from retain_grpo.core.maxrl import maxrl


def maxrl_estimator(
    token_level_rewards: torch.Tensor, response_mask: torch.Tensor, index: np.ndarray, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The advantages and the returns, each (rows, response width). `index`, (rows,), names each row's group."""
    rewards = token_level_rewards.sum(dim=-1, dtype=torch.float64).cpu().numpy()
    group = np.unique(index, return_inverse=True)[1]
    advantages = torch.from_numpy(maxrl(rewards, group)).to(token_level_rewards)[:, None] * response_mask
    return advantages, advantages


def offer_maxrl() -> None:
    """Register it with verl, unless a fork or a recipe has its own.

    Call it only for a run that names it: verl refuses a second estimator of one name, so it must not come first.
    """
    from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY

    ADV_ESTIMATOR_REGISTRY.setdefault("maxrl", maxrl_estimator)
