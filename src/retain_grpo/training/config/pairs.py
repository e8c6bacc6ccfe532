"""The flags that spread a command's rollouts over more prompts, two each, with the same steps."""

import math

from omegaconf import DictConfig

from retain_grpo.training.config.checks import filters_groups
from retain_grpo.training.config.options import RETAIN_GRPO
from retain_grpo.training.config.verl_config import value_of

_PAIR = 2
# verl counts these in prompts. Its micro-batches are in rollouts, and validation has an n of its own.
_IN_PROMPTS = ("data.train_batch_size", "data.gen_batch_size", "actor_rollout_ref.actor.ppo_mini_batch_size")
_ESTIMATORS_OF_GROUPS = ("grpo", "ema_grpo", "maxrl", RETAIN_GRPO)


def advice_on_pairs(config: DictConfig, rows: int) -> str | None:
    """A sentence with the flags for `retain_grpo` in pairs, or None for a command that has no large groups.

    `rows` are those of the training data, or 0 if it is not at hand. Where pairs would need more rows than that, or a
    part of a prompt, the flags are for the smallest group that fits.
    """
    n = config.actor_rollout_ref.rollout.n
    prompts = {key: value_of(config, key) for key in _IN_PROMPTS}
    # verl's async trainers set this one to 1, and then take as many prompts as a step needs.
    if prompts["data.gen_batch_size"] in (None, 1):
        del prompts["data.gen_batch_size"]
    # `doctor` asks before verl has checked the command.
    if not all(isinstance(count, int) and count > 0 for count in (n, config.trainer.total_epochs, *prompts.values())):
        return None
    if n <= _PAIR or config.algorithm.adv_estimator not in _ESTIMATORS_OF_GROUPS:
        return None
    sizes = {key: count * n for key, count in prompts.items()}  # in rollouts
    for group in range(_PAIR, n):
        is_whole = all(rollouts % group == 0 for rollouts in sizes.values())
        if is_whole and (not rows or max(sizes.values()) // group <= rows):
            break
    else:
        return None

    flags: dict[str, object] = {}
    if config.algorithm.adv_estimator != RETAIN_GRPO:
        flags["algorithm.adv_estimator"] = RETAIN_GRPO
    if filters_groups(config):
        flags["algorithm.filter_groups.enable"] = "false"
    flags["actor_rollout_ref.rollout.n"] = group
    flags |= {key: rollouts // group for key, rollouts in sizes.items()}
    flags |= _for_the_same_steps(config, rows, sizes["data.train_batch_size"] // group)
    name = "in pairs" if group == _PAIR else f"in groups of {group}, the smallest that these batches allow"
    typed = " ".join(f"{key}={value}" for key, value in flags.items())
    return f"{RETAIN_GRPO} gains most in small groups. For the same rollouts and steps {name}, add: {typed}"


def _for_the_same_steps(config: DictConfig, rows: int, new_batch: int) -> dict[str, int]:
    """An epoch drops its last, short batch, so a multiple of the epochs may not give the same number of steps."""
    trainer = config.trainer
    batch = config.data.train_batch_size
    if not rows:
        return {"trainer.total_epochs": math.ceil(trainer.total_epochs * new_batch / batch)}
    steps = min(rows // batch * trainer.total_epochs, trainer.total_training_steps or math.inf)
    steps_in_epoch = rows // new_batch
    flags = {"trainer.total_epochs": math.ceil(steps / steps_in_epoch)}
    if steps % steps_in_epoch and steps != trainer.total_training_steps:
        flags["trainer.total_training_steps"] = steps
    return flags
