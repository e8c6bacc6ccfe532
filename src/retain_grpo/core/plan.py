"""What the actor trains on besides the step's rollouts. The trainers and the benchmarks all call `plan_step`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from retain_grpo.core.anchors import anchor_advantages, draw_anchors, slip
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import Observation, PromptMemory
from retain_grpo.core.units import Units
from retain_grpo.util.types import Floats, Ints, PromptKey

ReplayKind = Literal["rescue", "rehearsal", "anchor"]
# The current policy's log-probability of each response's tokens, (response tokens,), with no gradient.
ScoreResponses = Callable[[Sequence[KeptResponse]], Sequence[Floats]]


@dataclass(frozen=True)
class BatchSize:
    """The size of the real batch, which bounds what is added to it."""

    prompts: int
    rollouts: int
    tokens: int  # of prompts and responses


@dataclass(frozen=True)
class Replay:
    """A kept response that is trained on as if the current policy had sampled it. Arrays are (response tokens,)."""

    kind: ReplayKind
    key: PromptKey
    response: KeptResponse
    advantages: Floats  # 0 where a tool or a user wrote the token
    log_probs: Floats  # under the current policy


@dataclass(frozen=True)
class StepPlan:
    """The rows to add to the actor's batch. The loss keeps the denominator of the real batch."""

    replays: list[Replay] = field(default_factory=list)
    slips: dict[PromptKey, float] = field(default_factory=dict)  # the mean slip of each response drawn as an anchor

    def count(self, kind: ReplayKind) -> int:
        return sum(replay.kind == kind for replay in self.replays)


@dataclass(frozen=True)
class _Choice:
    kind: ReplayKind
    key: PromptKey
    unit: float


class _Scored(NamedTuple):
    response: KeptResponse
    log_probs: Floats  # under the current policy


def plan_step(
    memory: PromptMemory, observation: Observation, size: BatchSize, units: Units, score: ScoreResponses
) -> StepPlan:
    """Choose the kept responses of one update, and their advantages. Call it after `observe` and before the update."""
    settings = memory.settings
    if not settings.keeps_responses:
        return StepPlan()

    failed = _rollouts_to_rescue(memory, observation)
    rescued = [observation.rewards.keys[row] for row in failed]
    choices = _choices("rescue", rescued, units.of_rescues(observation, failed))

    if settings.rehearsal_weight:
        resting = _prompts_to_rehearse(memory, size.prompts)
        choices += _choices("rehearsal", resting, units.of_rehearsals(resting))

    if settings.anchor_strength:
        rows = math.ceil(settings.anchor_row_share * size.rollouts)
        anchored = draw_anchors(memory, rows, settings.anchor_token_share * size.tokens)
        choices += _choices("anchor", anchored, units.of_anchors(anchored))
    return _weigh(memory, choices, score)


def _choices(kind: ReplayKind, keys: list[PromptKey], units: Floats) -> list[_Choice]:
    return [_Choice(kind, key, unit) for key, unit in zip(keys, units.tolist(), strict=True)]


def _rollouts_to_rescue(memory: PromptMemory, observation: Observation) -> Ints:
    """The lowest-scoring rollout of each group that has no success now, but has a kept one."""
    groups = observation.groups
    rollouts = []
    if memory.settings.rescue:
        for group in np.flatnonzero(groups.successes == 0):
            if groups.keys[group] in memory.kept:
                members = np.flatnonzero(groups.of_rollout == group)
                rollouts.append(members[observation.rewards.value[members].argmin()])
    return np.array(rollouts, dtype=np.int64)


def _prompts_to_rehearse(memory: PromptMemory, limit: int) -> list[PromptKey]:
    """A uniform draw of the resting prompts that have a kept response."""
    return list(islice(filter(memory.kept.__contains__, memory.scheduler.shuffled_resting()), limit))


def _weigh(memory: PromptMemory, choices: list[_Choice], score: ScoreResponses) -> StepPlan:
    """Score the chosen responses under the current policy, and give their tokens advantages."""
    settings = memory.settings
    weights = {"rescue": settings.rescue_weight, "rehearsal": settings.rehearsal_weight}
    evicted = memory.kept.evicted
    scored = _score_responses(memory, [choice.key for choice in choices], score)
    replays = []
    slips = {}
    for choice in choices:
        response, log_probs = scored[choice.key]
        if choice.kind == "anchor":
            token_slip = slip(response, log_probs)
            slips[choice.key] = float(token_slip[response.policy_tokens].mean())
            advantages = anchor_advantages(settings, choice.unit, token_slip) * response.policy_tokens
            if not advantages.any():
                continue
        else:
            advantages = np.where(response.policy_tokens, weights[choice.kind] * choice.unit, 0.0)
        replays.append(Replay(choice.kind, choice.key, response, advantages, log_probs))
    memory.kept.slip.update(slips)
    if memory.kept.evicted > evicted:  # new scores took room. Look-ups in a large store are slow, so only then
        for key in slips:
            if key not in memory.kept:
                del memory.kept.slip[key]
    return StepPlan(replays, slips)


def _score_responses(memory: PromptMemory, chosen: list[PromptKey], score: ScoreResponses) -> dict[PromptKey, _Scored]:
    """One forward pass serves the chosen responses, and those that anchors need a first score of.

    No update has moved the policy since the latter were kept, so this is the score that their slip is measured from.
    """
    new = memory.kept.unscored() if memory.settings.anchor_strength else []
    responses = {key: memory.kept[key] for key in [*new, *chosen]}
    if not responses:
        return {}
    scores = dict(zip(responses, score(list(responses.values())), strict=True))
    for key in new:
        responses[key] = replace(responses[key], log_probs=scores[key].astype(np.float32))
    memory.kept.set_log_probs({key: scores[key] for key in new})
    return {key: _Scored(responses[key], scores[key]) for key in chosen}
