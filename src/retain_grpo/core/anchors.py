"""Anchors: push a kept response's tokens back up by as much as they have slipped since it was kept."""

import math

import numpy as np
from numpy.typing import NDArray

from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.settings import MemorySettings
from retain_grpo.util.types import Floats, PromptKey

# The machine epsilon of each type whose rounding would pass for slip. That of float32 is too small to matter.
ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 0.0}
# Rounding moves the log-odds of likely and unlikely tokens alike. This covers what benchmarks.measure_rounding finds.
_EPSILONS_OF_LOG_ODDS = 48
# How well a stage is held follows the number of its responses that a step looks at, and hardly their share of the rows.
# A few miss most of what is slipping, so a small batch scores this many, and trains on the worst.
PROTECTED_SCORED = 128


def slip(then: NDArray[np.float32], now: Floats, rounding: float = 0.0) -> Floats:
    """The share of its probability that each token has lost, from 0 to 1, (response tokens,).

    `then` and `now` are the tokens' log-probabilities when the response was kept, and under the current policy.
    This is the gradient of the k3 estimate of KL(then || now), cut to one side: a token that has gained is left alone.
    So is one that fell by no more than `rounding`, the policy's entry in ROUNDING, can explain.
    """
    fall = np.maximum(then - now, 0.0)
    # A change of log-odds moves a log-probability by 1 - probability, so a sure token is allowed next to nothing.
    allowance = rounding * (1 + _EPSILONS_OF_LOG_ODDS * (1 - np.exp(then)))
    return np.where(fall <= allowance, 0.0, -np.expm1(-fall))


def anchor_advantages(settings: MemorySettings, unit: float, token_slip: Floats, floored: bool = True) -> Floats:
    """The advantage `w * u * (slip + f)` of each token of an anchored response, (response tokens,).

    A transcript is not `floored`, so it holds what the starting model gave it, and teaches nothing new.
    """
    return settings.anchor_strength * unit * (token_slip + settings.anchor_floor * floored)


def protected_rows(settings: MemorySettings, rollouts: int) -> int:
    """The most protected responses that a step of so many `rollouts` trains on."""
    return math.ceil(settings.protect_row_share * rollouts)


def draw_anchors(memory: PromptMemory, rollouts: int, tokens: int) -> list[PromptKey]:
    """Draw the different prompts whose kept responses may be anchored in a step of so many `rollouts` and `tokens`.

    Protected prompts come first, with their own share of the rows. The draw of the run's own favours those that have
    fallen from their best mean. Further protected ones come last, to make up PROTECTED_SCORED. The list ends where its
    prompts and responses would exceed `anchor_token_share`.
    """
    settings = memory.settings
    rng = memory.anchor_rng
    rows = protected_rows(settings, rollouts)
    protected = memory.protected.draw(max(rows, PROTECTED_SCORED), memory.kept, rng)
    # Always pushing the worst transcripts would teach the model those that it never knew.
    further = [key for key in protected[rows:] if key not in memory.transcripts]
    own = memory.kept.draws.draw(math.ceil(settings.own_row_share * rollouts), rng, settings.anchor_fall_gamma)
    room = settings.anchor_token_share * tokens
    drawn = []
    for key in [*protected[:rows], *own, *further]:
        room -= memory.kept.entry(key).shape.tokens
        if room < 0:
            break
        drawn.append(key)
    return drawn
