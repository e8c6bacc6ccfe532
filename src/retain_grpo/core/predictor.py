"""The `retain_grpo` estimator: the memory predicts each rollout's reward, and so takes the place of a large group."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from retain_grpo.core.bank import FADING, WINDOW, PromptMemoryBank
from retain_grpo.core.baseline import Terms, checked_rollouts
from retain_grpo.core.groups import Groups, update_bank
from retain_grpo.core.rewards import Rewards
from retain_grpo.util.types import Floats, PromptKey

PRIOR_ROLLOUTS = 0.5  # how many of a prompt's own rollouts the overall mean counts as
OVERALL_DECAY = 0.8  # a step
# Dividing by the prediction weights hard prompts up. Without a floor, their lucky answers would swamp the rest.
LOWEST_DIVISOR = 0.25
# As its successes near this count, a prompt is weighted up too. Over many epochs, what the policy has learnt would
# otherwise have too little say against the lucky answers to hard prompts.
SETTLED_SUCCESSES = 24


def predicted_mean(successes: Floats, rollouts: Floats, overall_mean: float) -> Floats:
    """A prompt's mean reward in [0, 1], from its faded counts, drawn towards the mean of all prompts."""
    return (successes + PRIOR_ROLLOUTS * overall_mean) / (rollouts + PRIOR_ROLLOUTS)


def retain_terms(bank: PromptMemoryBank, rewards: Rewards, groups: Groups) -> Terms:
    """The terms of `A = (r - p) / max(min(p, 1 - S / 24), 0.25)`, where `r` and its prediction `p` are in [0, 1].

    `groups` is what `update_bank` returned for these `rewards`. Call it once for each training step, since it also
    moves the bank's overall mean `b`. A reward outside its range is clipped in predictions, but not in its own `r`.
    """
    scaled = rewards.scaled.clip(0, 1)
    if groups.keys:
        step_mean = float(np.average(groups.group_mean, weights=groups.count))
        earlier = step_mean if bank.overall_mean is None else bank.overall_mean
        bank.overall_mean = step_mean + OVERALL_DECAY * (earlier - step_mean)

    # A prediction leaves out its own rollout, so the baseline adds no bias.
    other_successes = groups.spread(groups.after.successes) - scaled
    other_rollouts = groups.spread(groups.after.rollouts) - rewards.valid
    predicted = predicted_mean(other_successes, other_rollouts, bank.overall_mean or 0.0)
    left = FADING**groups.count
    # A bank that was made in larger groups can hold more than a window, in which any prompt would look settled.
    in_window = WINDOW / np.maximum(left * groups.before.rollouts, WINDOW)
    earlier_successes = groups.spread(left * groups.before.successes * in_window)
    divisor = np.minimum(predicted, 1 - earlier_successes / SETTLED_SUCCESSES).clip(min=LOWEST_DIVISOR)
    width = rewards.high - rewards.low
    return Terms(
        reward=np.where(rewards.valid, rewards.value, 0.0),
        baseline=rewards.low + width * predicted,
        scale=rewards.valid / (width * divisor),
        kl_scale=np.ones(len(predicted)),
    )


def retain_advantages(
    bank: PromptMemoryBank,
    keys: Sequence[PromptKey] | ArrayLike,
    rewards: Sequence[float | None] | ArrayLike,
    *,
    kl_penalties: ArrayLike | None = None,
) -> Floats:
    """Update `bank` from one prompt key and one reward per rollout, and return the advantages, shape (rollouts,).

    Call it once for each training step. A prompt may have any number of rollouts, and the bank's `rollout_n` is not
    read. A NaN, infinite or None reward is left out and gets advantage 0. `kl_penalties`, one per rollout, are taken
    off the reward but never reach the bank. On bad input the bank is left as it was.
    """
    scored, penalties = checked_rollouts(bank.settings, keys, rewards, kl_penalties)
    bank.pools_visits = True
    groups = update_bank(bank, scored)
    return retain_terms(bank, scored, groups).advantages(penalties)
