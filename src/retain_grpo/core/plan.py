"""Which kept responses the actor trains on besides the step's rollouts, and with what advantages.

The trainers and the benchmarks all take a step in this way:

    observation = memory.observe(rewards, fetch)
    plan = plan_step(memory, observation, size, units, score)
    plan.record_in(memory)
    # Then update the policy on the real rollouts and on plan.replays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from retain_grpo.core.anchors import anchor_advantages, draw_anchors, slip
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import Observation, PromptMemory
from retain_grpo.core.units import Units
from retain_grpo.util.types import Floats, Ints, PromptKey

ReplayKind = Literal["rescue", "anchor"]
# Given responses, returns the current policy's log-probabilities of each, (response tokens,), with no gradient.
ScoreResponses = Callable[[Sequence[KeptResponse]], Sequence[Floats]]


@dataclass(frozen=True)
class BatchSize:
    """The size of the real batch, which bounds what is added to it."""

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
    """The rows to add to the actor's batch in one update, and what was measured in choosing them.

    The loss keeps the denominator of the real batch. A run that is only watched has the empty plan.
    """

    replays: list[Replay] = field(default_factory=list)
    slips: dict[PromptKey, float] = field(default_factory=dict)  # the mean slip of each response drawn as an anchor
    # The log-probabilities, (response tokens,), of the kept responses that had none. Slip is measured from these.
    first_scores: dict[PromptKey, NDArray[np.float32]] = field(default_factory=dict)

    def count(self, kind: ReplayKind) -> int:
        """How many of the replays are of this kind."""
        return sum(replay.kind == kind for replay in self.replays)

    def record_in(self, memory: PromptMemory) -> None:
        """Store the rescues, slips and first scores in the memory. Call it once, before the next `observe`."""
        for replay in self.replays:
            if replay.kind == "rescue":
                memory.kept.entry(replay.key).rescues += 1
        for key, mean_slip in self.slips.items():
            memory.kept.entry(key).slip = mean_slip
        memory.kept.set_log_probs(self.first_scores)


def plan_step(
    memory: PromptMemory,
    observation: Observation,
    size: BatchSize,
    units: Units,
    score: ScoreResponses,
    rounding: float = 0.0,
) -> StepPlan:
    """Choose the kept responses of one update, and give their tokens advantages.

    Call it after `memory.observe` and before the update. `score` is called at most once. The memory's random
    generators move on, and all else in it stays as it is until `StepPlan.record_in`. `rounding` is the entry in
    `anchors.ROUNDING` of the type that `score` computes in.
    """
    settings = memory.settings
    kept = memory.kept
    if not settings.keeps_responses:
        return StepPlan()

    failed = _rollouts_to_rescue(memory, observation)
    rescued = [observation.rewards.keys[row] for row in failed]
    anchored = draw_anchors(memory, size.rollouts, size.tokens) if settings.anchor_strength else []

    # No update has moved the policy since the unscored responses were kept, so this pass gives their first scores.
    unscored = kept.unscored()
    responses = {key: kept[key] for key in dict.fromkeys([*unscored, *rescued, *anchored])}  # one read each
    now = dict(zip(responses, score(list(responses.values())), strict=True)) if responses else {}
    first_scores = {key: now[key].astype(np.float32) for key in unscored}

    def evenly_weighted(kind: ReplayKind, key: PromptKey, advantage: float) -> Replay:
        return Replay(kind, key, responses[key], np.where(responses[key].policy_tokens, advantage, 0.0), now[key])

    replays = []
    for key, unit in zip(rescued, units.of_rescues(observation, failed).tolist(), strict=True):
        replays.append(evenly_weighted("rescue", key, settings.rescue_weight * unit))

    slips = {}
    for key, unit in zip(anchored, units.of_anchors(anchored).tolist(), strict=True):
        response = responses[key]
        then = first_scores[key] if response.log_probs is None else response.log_probs
        token_slip = slip(then, now[key], rounding)
        slips[key] = float(token_slip[response.policy_tokens].mean())
        floored = key not in memory.transcripts
        advantages = anchor_advantages(settings, unit, token_slip, floored) * response.policy_tokens
        if advantages.any():
            replays.append(Replay("anchor", key, response, advantages, now[key]))
    return StepPlan(replays, slips, first_scores)


def _rollouts_to_rescue(memory: PromptMemory, observation: Observation) -> Ints:
    """The position of one rollout of each group that has no success now, but has a kept one with a use left."""
    groups = observation.groups
    rollouts = []
    for group in np.flatnonzero(groups.successes == 0):
        if memory.can_rescue(groups.keys[group]):
            rollouts.append(np.flatnonzero(groups.of_rollout == group)[0])
    return np.array(rollouts, dtype=np.int64)
