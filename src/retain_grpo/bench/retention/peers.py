"""GRPO, and stand-ins for the methods that change which prompts it samples, or its baseline."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from verl.trainer.ppo.core_algos import get_adv_estimator_fn

from retain_grpo.bench.common.trainer import STEP_ROLLOUTS, Arena, Rollouts
from retain_grpo.bench.retention.tasks import TRAINING_PROMPTS
from retain_grpo.util.types import Floats, Ints


def grpo_advantages(rewards: Floats, group: Ints, divide_by_std: bool = True) -> Floats:
    """From verl's own estimator. All are (rows,), and `group` numbers the groups from 0."""
    column = torch.from_numpy(rewards).float()[:, None]
    estimator = get_adv_estimator_fn("grpo_vectorized")
    advantages, _ = estimator(column, torch.ones_like(column), group, norm_adv_by_std_in_grpo=divide_by_std)
    return advantages[:, 0].double().numpy()


def groups_of(batch: Rollouts, n: int) -> Ints:
    """The group of each row of a batch that has `n` rollouts a prompt."""
    return np.arange(len(batch)) // n


def shuffled(arena: Arena) -> Iterator[int]:
    """The training problems, sweep after sweep."""
    while True:
        yield from arena.rng.permutation(arena.available).tolist()


def take(problems: Iterator[int], count: int) -> Ints:
    return np.array(list(islice(problems, count)), dtype=np.int64)


def _train_as_verl_does(arena: Arena, batch: Rollouts, divide_by_std: bool = True, skip: bool = True) -> None:
    advantages = grpo_advantages(batch.rewards, groups_of(batch, arena.n), divide_by_std)
    arena.train(batch.problem, batch.responses, advantages, skip)


def grpo(arena: Arena, divide_by_std: bool = True, skip: bool = True) -> None:
    """Without `skip`, rows with no advantage go through the backward pass too, as they do in stock verl."""
    problems = shuffled(arena)
    while True:
        _train_as_verl_does(arena, arena.roll_out(take(problems, arena.batch_prompts)), divide_by_std, skip)


def dapo(arena: Arena) -> None:
    """Drop uniform groups and refill. Surplus groups wait for the next step, so none of the budget is wasted."""
    problems = shuffled(arena)
    waiting: list[Rollouts] = []
    while True:
        while len(waiting) < arena.batch_prompts:
            batch = arena.roll_out(take(problems, arena.batch_prompts))
            groups = (batch[start : start + arena.n] for start in range(0, len(batch), arena.n))
            waiting += [group for group in groups if 0 < group.rewards.sum() < arena.n]
        _train_as_verl_does(arena, Rollouts.join(waiting[: arena.batch_prompts]))
        del waiting[: arena.batch_prompts]


def greso(arena: Arena) -> None:
    """Skip a prompt more often the longer its run of all-wrong (kind 0) or all-right (kind 1) groups."""
    explore = np.array([0.5, 0.5])
    wanted_share = np.array([1 / 6, 1 / 12])
    kind = np.zeros(TRAINING_PROMPTS, dtype=np.int64)
    run = np.zeros(TRAINING_PROMPTS, dtype=np.int64)
    problems = (p for p in shuffled(arena) if arena.rng.random() < max(explore[kind[p]] ** run[p], 0.01))
    while True:
        batch = arena.roll_out(take(problems, arena.batch_prompts))
        drawn = batch.problem[:: arena.n]
        means = batch.rewards.reshape(-1, arena.n).mean(axis=1)
        uniform = (means == 0) | (means == 1)
        new_kind = (means == 1).astype(np.int64)
        run[drawn] = uniform * (1 + run[drawn] * (kind[drawn] == new_kind))
        kind[drawn] = new_kind
        too_many = np.array([(means == 0).mean(), (means == 1).mean()]) > wanted_share
        explore[:] = (explore + np.where(too_many, -0.01, 0.01)).clip(0.05, 0.95)
        _train_as_verl_does(arena, batch)


def spo(arena: Arena) -> None:
    """One rollout a prompt, against a Beta tracker that forgets faster when the policy has moved more."""
    wins = np.zeros(TRAINING_PROMPTS)
    losses = np.zeros(TRAINING_PROMPTS)
    last_chance = np.zeros(TRAINING_PROMPTS)
    last_response = np.zeros((TRAINING_PROMPTS, arena.data.response_length), dtype=np.int64)
    known = 0

    def remember(batch: Rollouts) -> None:
        last_response[batch.problem] = batch.responses
        last_chance[batch.problem] = np.exp(batch.log_probs.sum(axis=1)) + 1e-30

    while True:
        if known < arena.available:
            new = np.arange(known, arena.available)
            known = arena.available
            first = arena.roll_out(new)
            wins[new] = first.rewards.reshape(-1, arena.n).sum(axis=1)
            losses[new] = arena.n - wins[new]
            remember(first[:: arena.n])
        value = wins[:known] / (wins[:known] + losses[:known])
        weights = np.sqrt(value * (1 - value)) + 0.05
        size = min(STEP_ROLLOUTS, known)
        batch = arena.roll_out(arena.rng.choice(known, size, replace=False, p=weights / weights.sum()), samples=1)
        drawn = batch.problem
        ratio = (arena.policy.probability(arena.data.prompts[drawn], last_response[drawn]) + 1e-30) / last_chance[drawn]
        discount = (2 ** (-(ratio - 1 - np.log(ratio)) / 0.06)).clip(0.875, 0.96)
        wins[drawn] = discount * wins[drawn] + batch.rewards
        losses[drawn] = discount * losses[drawn] + 1 - batch.rewards
        remember(batch)
        advantages = batch.rewards - value[drawn]
        arena.train(drawn, batch.responses, (advantages - advantages.mean()) / (advantages.std() + 1e-6))
