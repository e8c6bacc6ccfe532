"""The memory: the bank, the schedule and the kept responses, which observe real rollouts together."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from retain_grpo.core.bank import MEAN_TOLERANCE, PromptMemoryBank
from retain_grpo.core.groups import Groups, update_bank
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.core.luck import Answer, guess_chances, successes_beyond_luck
from retain_grpo.core.protected import ProtectedPrompts
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.schedule import PromptScheduler
from retain_grpo.core.settings import MemorySettings
from retain_grpo.util.types import Floats, Ints, PromptKey

# Given positions of rollouts, returns their tokens. None stands for a rollout that must not be replayed, such as one
# that hit the length limit.
FetchResponses = Callable[[list[int]], Sequence[KeptResponse | None]]


@dataclass(frozen=True)
class Observation:
    """What the memory made of one step's rollouts."""

    rewards: Rewards
    groups: Groups
    review_intervals: Ints  # (prompts,): the sweeps until each is due again, or 0 if it does not rest


class PromptMemory:
    """All that a run remembers of each prompt: its mean in the bank, when it is due, and its latest success.

    It reads rewards and never advantages, so it works under any estimator. A step calls `draw_batch`, rolls those
    prompts out, and calls `observe`.

    `keys` are the training prompts, which the schedule draws from. The bank and the kept responses may hold others.
    """

    def __init__(
        self, bank: PromptMemoryBank, keys: Sequence[PromptKey], settings: MemorySettings, seed: int = 0
    ) -> None:
        self.bank = bank
        self.settings = settings
        self.scheduler = PromptScheduler(bank, keys, settings, seed)
        self.kept = KeptResponses()
        self.turned_away = 0  # the successes so far for which `kept_responses_max_mb` left no room
        self.anchor_rng = np.random.default_rng([seed, 1])  # its own stream, so anchors do not change the batches
        self.protected = ProtectedPrompts({})
        self.transcripts: set[PromptKey] = set()  # the protected whose response is given text, and no success
        self.guessable: dict[PromptKey, int] = {}  # how many of a group must succeed for one to be kept, if over 1
        self.kept.expect_scores(self._needs_scores)

    def protect(self, keys: Iterable[PromptKey], source_of: Callable[[PromptKey], str] = lambda _key: "") -> None:
        """Name the prompts of an earlier stage, whose kept responses have anchored rows of their own."""
        self.protected = ProtectedPrompts({key: source_of(key) for key in keys})
        self.kept.expect_scores(self._needs_scores)
        self.kept.draws.leave_out({*self.protected, *self.guessable})

    def find_guessable(self, answers: Mapping[PromptKey, Answer]) -> None:
        """Apply `keep_max_luck`, given each training prompt's answer.

        A guessable prompt's success is kept only from a group with more of them than luck explains. It may rescue,
        but is never anchored: if it is a wrong chain after all, an anchor would undo what other prompts correct.
        """
        max_luck = self.settings.keep_max_luck
        if max_luck is None:
            return
        for key, chance in guess_chances(answers).items():
            needed = successes_beyond_luck(chance, self.bank.group_size, max_luck)
            if needed > 1:
                self.guessable[key] = needed
        self.kept.draws.leave_out({*self.protected, *self.guessable})

    def draw_batch(self, size: int) -> list[PromptKey]:
        """`size` different training prompts, by the schedule."""
        return [self.scheduler.keys[position] for position in self.scheduler.draw(size)]

    def observe(self, rewards: Rewards, fetch: FetchResponses, step: int = 0) -> Observation:
        """Take in real rollouts: update the bank and the schedule, and keep each prompt's latest success.

        `fetch` is asked for the tokens of the successes that are to be kept, and is not called after this returns.
        `step` is stored with them.
        """
        groups = update_bank(self.bank, rewards)
        intervals = self.scheduler.record(groups)
        if self.settings.keeps_responses:
            self._keep_successes(rewards, groups, fetch, step)
            for key, mean in zip(groups.keys, groups.after.mean.tolist(), strict=True):
                self.kept.draws.record_mean(key, mean)
        return Observation(rewards, groups, intervals)

    def keep(self, key: PromptKey, response: KeptResponse) -> None:
        """Make `response` the prompt's kept one, if `kept_responses_max_mb` leaves room. A protected one always has."""
        bound_mb = self.settings.kept_responses_max_mb
        if bound_mb is None or key in self.protected or self.kept.has_room(key, response, bound_mb * 2**20):
            self.kept.keep(key, response)
        else:
            self.turned_away += 1

    def can_rescue(self, key: PromptKey) -> bool:
        """Whether rescue is on, and the prompt has a kept response with a use left."""
        max_uses = self.settings.rescue_max_uses or math.inf
        return self.settings.rescue and key in self.kept and self.kept.entry(key).rescues < max_uses

    def _needs_scores(self, key: PromptKey) -> bool:
        """Whether this run may anchor the prompt. A later stage scores the other responses if it needs them."""
        return self.settings.own_row_share > 0 or key in self.protected

    def _successes_in_full_group(self, rewards: Rewards, groups: Groups) -> Floats:
        """How many of each prompt's successes speak against their being luck, (prompts,).

        A pair cannot show more than luck, so where visits are pooled, the prompt's mean stands in for a full group.
        With a shaped reward, that mean is placed between what the step's failures and its successes scored.
        """
        in_this_group = groups.successes.astype(np.float64)
        if not (self.bank.pools_visits and rewards.success.any()):
            return in_this_group
        scores = rewards.scaled.clip(0, 1)
        failed = rewards.valid & ~rewards.success
        of_failure = scores[failed].mean() if failed.any() else 0.0
        of_success = scores[rewards.success].mean()
        if of_success <= of_failure + MEAN_TOLERANCE:  # the mean says nothing of success
            return in_this_group
        pass_rate = (groups.after.mean - of_failure) / (of_success - of_failure)
        return np.round(pass_rate * groups.after.in_full_group).clip(min=1)

    def _keep_successes(self, rewards: Rewards, groups: Groups, fetch: FetchResponses, step: int) -> None:
        candidates: dict[PromptKey, list[int]] = {}
        # A protected prompt may never be sampled again, so any success of its is kept.
        needed = [1 if key in self.protected else self.guessable.get(key, 1) for key in groups.keys]
        beyond_luck = groups.spread(self._successes_in_full_group(rewards, groups) >= needed) > 0
        for row in np.flatnonzero(rewards.keepable & beyond_luck).tolist():
            candidates.setdefault(rewards.keys[row], []).append(row)
        pass_rates = groups.spread(groups.successes / groups.count)
        # Fetching tokens is costly, so a prompt's earlier successes are read only if its last cannot be kept.
        while candidates:
            rows = [remaining.pop() for remaining in candidates.values()]
            for row, response in zip(rows, fetch(rows), strict=True):
                key = rewards.keys[row]
                if response is not None:
                    described = replace(response, step=step, reward=rewards.value[row], pass_rate=pass_rates[row])
                    self.keep(key, described)
                if response is not None or not candidates[key]:
                    del candidates[key]
