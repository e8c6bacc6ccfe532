"""The product's core beside the in-process trainer, driven as the adapters drive it in verl."""

from collections.abc import Sequence

import numpy as np

from benchmarks.common.policy import PAD, response_mask
from benchmarks.common.trainer import AddedRows, Rollouts, Trainer
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.luck import Answer
from retain_grpo.core.memory import Observation, PromptMemory
from retain_grpo.core.plan import BatchSize, choose_replays, weigh_replays
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.settings import MemorySettings
from retain_grpo.core.units import Units
from retain_grpo.util.types import Floats, Ints


class TrainerMemory:
    """The memory of one in-process run. A problem's key is its position in the trainer's problems.

    With `sound_only`, a lucky success is not kept. That is an oracle, which no real reward function has.
    """

    def __init__(
        self, trainer: Trainer, bank: PromptMemoryBank, settings: MemorySettings, sound_only: bool = False
    ) -> None:
        self.bank = bank
        self.core = PromptMemory(self.bank, [], settings, seed=int(trainer.rng.integers(2**31)))
        self._trainer = trainer
        self._sound_only = sound_only

    def admit_new_problems(self) -> Ints:
        """Schedule the problems that have joined the training data, as a resume on more data does. Returns them."""
        earlier = self.core
        new = np.arange(len(earlier.scheduler.keys), self._trainer.available)
        if len(new):
            self.core = PromptMemory(self.bank, range(self._trainer.available), earlier.settings)
            self.core.kept = earlier.kept
            self.core.anchor_rng = earlier.anchor_rng
            self.core.scheduler.load_state_dict(earlier.scheduler.state_dict())
            self.core.transcripts = earlier.transcripts
            self.core.protect(earlier.protected)
            problems = self._trainer.problems
            available = range(self._trainer.available)
            self.core.find_guessable(
                {key: Answer(problems.sources[key], problems.truth_of(key), key) for key in available}
            )
        return new

    def protect_earlier_stage(self) -> None:
        """Sample the earlier stage's problems once, as `algorithm.protect_files` does."""
        self.core.protect(self._trainer.earlier.tolist())
        for batch in self._trainer.roll_out_earlier(self.bank.group_size):
            self.observe(batch)

    def protect_transcripts(self) -> None:
        """Keep a right response to each of the earlier stage's problems, as `algorithm.protect_transcripts` would."""
        problems = self._trainer.problems
        earlier = self._trainer.earlier.tolist()
        self.core.protect(earlier)
        self.core.transcripts = set(earlier)
        for problem, answer in zip(earlier, problems.answers[np.searchsorted(problems.owner, earlier)], strict=True):
            prompt = problems.prompts[problem]
            length = response_mask(answer[None], problems.end).sum()
            self.core.kept.keep(problem, KeptResponse.of(prompt[prompt != PAD], answer[:length]))

    def observe(self, batch: Rollouts) -> Observation:
        """Show the memory these rollouts."""
        trainer = self._trainer
        lengths = response_mask(batch.responses, trainer.policy.end).sum(axis=1)
        refused = lengths == trainer.recipe.response_limit
        if self._sound_only:
            refused |= trainer.problems.is_lucky(batch.problem, batch.responses)

        def response(row: int) -> KeptResponse | None:
            if refused[row]:
                return None
            trainer.kept[int(batch.problem[row])] = batch.responses[row]
            prompt = trainer.problems.prompts[batch.problem[row]]
            return KeptResponse.of(prompt[prompt != PAD], batch.responses[row, : lengths[row]])

        rewards = Rewards.of(batch.problem.tolist(), batch.rewards)
        return self.core.observe(rewards, lambda rows: [response(row) for row in rows])

    def replays(self, batch: Rollouts, observation: Observation, units: Units) -> AddedRows:
        """The rows that the plan adds to the update on `batch`."""
        trainer = self._trainer
        size = BatchSize(len(batch), trainer.problems.tokens(batch.problem, batch.responses))
        chosen = choose_replays(self.core, observation, size)
        kept = [self.core.kept[key] for key in chosen.keys]
        log_probs = dict(zip(chosen.keys, self._score(kept) if kept else [], strict=True))
        plan = weigh_replays(self.core, chosen, dict(zip(chosen.keys, kept, strict=True)), log_probs, units)
        plan.record_in(self.core)
        responses = [replay.response for replay in plan.replays]
        return self.as_rows(responses, [replay.advantages for replay in plan.replays])

    def as_rows(self, responses: Sequence[KeptResponse], advantages: Sequence[Floats]) -> AddedRows:
        """Kept responses as the trainer takes them. Each one's advantages are (its tokens,)."""
        problem, tokens = self._as_arrays(responses)
        padded = np.zeros(tokens.shape)
        for row, values in zip(padded, advantages, strict=True):
            row[: len(values)] = values
        return AddedRows(problem, tokens, padded)

    def _score(self, responses: Sequence[KeptResponse]) -> list[Floats]:
        log_probs = self._trainer.score(*self._as_arrays(responses))
        return [row[: len(response.response_ids)] for row, response in zip(log_probs, responses, strict=True)]

    def _as_arrays(self, responses: Sequence[KeptResponse]) -> tuple[Ints, Ints]:
        problem = np.array([response.key for response in responses], dtype=np.int64)
        return problem, self._trainer.problems.padded([response.response_ids for response in responses])
