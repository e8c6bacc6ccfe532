"""Which kept responses the actor trains on besides the step's rollouts, and with what advantages.

The trainers and the benchmarks all take a step in this way:

    observation = memory.observe(rewards, fetch)
    chosen = choose_replays(memory, observation, size)
    responses = {key: memory.kept[key] for key in chosen.keys}
    plan = weigh_replays(memory, chosen, responses, score(responses), units)
    plan.record_in(memory)
    # Then update the policy on the real rollouts and on plan.replays.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from retain_grpo.core.anchors import anchor_advantages, draw_anchors, protected_rows, slip
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import Observation, PromptMemory
from retain_grpo.core.units import Units
from retain_grpo.util.types import Floats, PromptKey

ReplayKind = Literal["rescue", "anchor"]


@dataclass(frozen=True)
class BatchSize:
    """The size of the real batch, which bounds what is added to it."""

    rollouts: int
    tokens: int  # of prompts and responses


@dataclass(frozen=True)
class Chosen:
    """The prompts whose kept responses one update needs. A prompt may be chosen for several reasons."""

    observation: Observation
    rescued: dict[PromptKey, int]  # each with the position in `observation` of one rollout of its failed group
    anchored: list[PromptKey]  # all are scored, and so have their slip measured
    protected_rows: int  # how many of the protected among those are trained on
    # No update has moved the policy since these were kept, so this step's pass gives their first log-probabilities.
    unscored: list[PromptKey]

    @property
    def keys(self) -> list[PromptKey]:
        """Each of those prompts, once."""
        return list(dict.fromkeys([*self.unscored, *self.rescued, *self.anchored]))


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


def choose_replays(memory: PromptMemory, observation: Observation, size: BatchSize) -> Chosen:
    """Choose the kept responses of one update. It reads no tokens, and moves only the memory's random generator.

    Call it after `memory.observe` and before the update.
    """
    anchored = draw_anchors(memory, size.rollouts, size.tokens) if memory.settings.anchor_strength else []
    rows = protected_rows(memory.settings, size.rollouts)
    return Chosen(observation, _groups_to_rescue(memory, observation), anchored, rows, memory.kept.unscored())


def weigh_replays(
    memory: PromptMemory,
    chosen: Chosen,
    responses: Mapping[PromptKey, KeptResponse],
    log_probs: Mapping[PromptKey, Floats],
    units: Units,
    rounding: float = 0.0,
) -> StepPlan:
    """Give the tokens of the chosen responses their advantages. The memory stays as it is until `StepPlan.record_in`.

    A chosen prompt that `responses` lacks, as when its tokens were damaged, is left out. `log_probs` are the current
    policy's of each response, (response tokens,), and `rounding` is the entry in `anchors.ROUNDING` of the type that
    they were computed in.
    """
    settings = memory.settings
    first_scores = {key: log_probs[key].astype(np.float32) for key in chosen.unscored if key in responses}
    replays = []

    rescued = [key for key in chosen.rescued if key in responses]
    failed = np.array([chosen.rescued[key] for key in rescued], dtype=np.int64)
    for key, unit in zip(rescued, units.of_rescues(chosen.observation, failed).tolist(), strict=True):
        advantages = np.where(responses[key].policy_tokens, settings.rescue_weight * unit, 0.0)
        replays.append(Replay("rescue", key, responses[key], advantages, log_probs[key]))

    anchored = [key for key in chosen.anchored if key in responses]
    token_slips = {}
    slips = {}
    for key in anchored:
        response = responses[key]
        then = first_scores[key] if response.log_probs is None else response.log_probs
        token_slips[key] = slip(then, log_probs[key], rounding)
        slips[key] = float(token_slips[key][response.policy_tokens].mean())

    trained = memory.protected.most_slipped(chosen.protected_rows, slips)
    trained += [key for key in anchored if key not in memory.protected]
    for key, unit in zip(trained, units.of_anchors(trained).tolist(), strict=True):
        response = responses[key]
        floored = key not in memory.transcripts
        advantages = anchor_advantages(settings, unit, token_slips[key], floored) * response.policy_tokens
        if advantages.any():
            replays.append(Replay("anchor", key, response, advantages, log_probs[key]))
    return StepPlan(replays, slips, first_scores)


def _groups_to_rescue(memory: PromptMemory, observation: Observation) -> dict[PromptKey, int]:
    """The prompts that have no success now, but a kept one with a use left, each with its first rollout's position."""
    groups = observation.groups
    rescued = {}
    for group in np.flatnonzero(groups.successes == 0):
        if memory.can_rescue(groups.keys[group]):
            rescued[groups.keys[group]] = int(np.flatnonzero(groups.of_rollout == group)[0])
    return rescued
