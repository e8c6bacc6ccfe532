"""Asks the run's estimator for its unit: the advantage of one success among n - 1 failures."""

import inspect

import numpy as np
import torch
from omegaconf import DictConfig

from retain_grpo.core.rewards import UNIT_RANGE


def measure_unit(config: DictConfig, reward_range: tuple[float, float]) -> float:
    """The advantage that the run's estimator gives one success among n - 1 failures. It is run on that group."""
    from verl import DataProto
    from verl.trainer.ppo.core_algos import get_adv_estimator_fn
    from verl.trainer.ppo.ray_trainer import compute_advantage

    algorithm = config.algorithm
    n = config.actor_rollout_ref.rollout.n
    low, high = reward_range
    rewards = torch.tensor([high, *[low] * (n - 1)], dtype=torch.float32)
    one_token = torch.ones(n, 1, dtype=torch.int64)
    # Besides the rewards, what verl's outcome estimators may ask for, in a form that favours no rollout.
    tensors = {
        "token_level_rewards": rewards[:, None],
        "response_mask": one_token,
        "prompts": one_token,
        "attention_mask": one_token.repeat(1, 2),
        "old_log_probs": torch.full((n, 1), 0.5).log(),
        "sum_pi_squared": torch.full((n, 1), 0.5),
    }
    # verl hands this one on whenever the batch has it, and not every estimator accepts it.
    if "reward_baselines" in inspect.signature(get_adv_estimator_fn(algorithm.adv_estimator)).parameters:
        tensors["reward_baselines"] = torch.full((n,), low)
    columns = {key: rewards.numpy() for key in algorithm.get("gdpo_reward_keys") or ()}
    group = DataProto.from_dict(tensors, {"uid": np.array(["group"] * n, dtype=object), **columns})
    scored = compute_advantage(
        group,
        adv_estimator=algorithm.adv_estimator,
        gamma=algorithm.gamma,
        lam=algorithm.lam,
        num_repeat=n,
        norm_adv_by_std_in_grpo=algorithm.get("norm_adv_by_std_in_grpo", True),
        config=algorithm,
    )
    return float(scored.batch["advantages"][0, 0])


def why_no_unit(config: DictConfig) -> str | None:
    """Why the run's estimator has no unit, as a phrase for a message. None if it has one.

    It is also None for an estimator that is not registered yet, since a recipe may add its own later.
    """
    from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY

    name = config.algorithm.adv_estimator
    if name not in ADV_ESTIMATOR_REGISTRY:
        return None
    try:
        unit = measure_unit(config, UNIT_RANGE)
    except Exception as error:  # an estimator is anyone's code
        return f"{name} needs more than a group's rewards ({type(error).__name__}: {str(error)[:80]})"
    return None if 0 < unit < np.inf else f"{name} gives it {unit:g}"
