"""Pre-initialisation: one group of rollouts of each new prompt before training, with no gradient."""

import time
from collections.abc import Container

from omegaconf import DictConfig

from retain_grpo.core.memory import PromptMemory
from retain_grpo.training.config.options import Options
from retain_grpo.training.config.run_data import RunData
from retain_grpo.training.launch.origin import Origin
from retain_grpo.training.launch.pre_init_journal import PreInitJournal
from retain_grpo.training.launch.start import Start
from retain_grpo.training.step.observer import Observer
from retain_grpo.training.step.protocol import Generate
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

_SECONDS_BETWEEN_LINES = 10


def prompts_to_sample(
    options: Options, data: RunData, memory: PromptMemory, origin: Origin, sampled: Container[str]
) -> list[str]:
    """The prompts that a launch samples before it trains. `sampled` are the protected that an earlier one did."""
    fills_bank = options.pre_inits and origin.needs_pre_init
    unseen = [key for key in data.training.table.keys if key not in memory.bank] if fills_bank else []
    unsampled = [key for key in data.protected_keys if key not in memory.kept and key not in sampled]
    return list(dict.fromkeys([*unseen, *unsampled]))


class PreInit:
    """Samples the training prompts that the bank lacks, and the protected prompts that have no kept response.

    The prompts go to the rollout engine in chunks of one batch. Each chunk is journalled, so that a crash does not cost
    the pass.
    """

    def __init__(self, config: DictConfig, options: Options, start: Start, observer: Observer) -> None:
        self.sampled = set(start.sampled)  # the protected prompts that have been sampled, solved or not
        self._start = start
        self._observer = observer
        self._chunk_size = config.data.train_batch_size
        self._reuses_journal = config.trainer.resume_mode != "disable"
        self._options = options
        self._journal = PreInitJournal(start.folder, start.memory, options.success, start.origin.resumed)

    def run(self, generate: Generate) -> bool:
        """Sample whatever is still missing, and have the memory observe it. Returns whether it observed anything."""
        memory = self._start.memory
        data = self._start.data
        keys = prompts_to_sample(self._options, data, memory, self._start.origin, self.sampled)
        if not keys:
            return False
        if not self._reuses_journal:
            self.discard_journal()

        outstanding = set(keys)  # those with no valid reward yet
        for rewards, fetch in self._journal.replay(outstanding, self._start.judge.ranges):
            observation = self._observer.observe(self._start.origin.step, rewards, fetch)
            outstanding.difference_update(observation.groups.keys)
            self._start.storage.write_out()
        remaining = [key for key in keys if key in outstanding]
        outstanding -= self._sample(remaining, generate, saved=len(keys) - len(remaining))
        if outstanding:
            example = next(key for key in keys if key in outstanding)
            logger.warning(
                "Pre-init: %d prompts got no valid reward, such as %s. They start unseen.", len(outstanding), example
            )

        self.sampled |= set(keys).intersection(data.protected_keys) - outstanding
        if len(outstanding) == len(keys):
            return False
        # A relaunch does not replay pre-init's evictions, which have shuffled these places.
        memory.kept.draws.set_places({key: place for place, key in enumerate(memory.kept)})
        return True

    def discard_journal(self) -> None:
        """Delete the journal. Call it once a checkpoint holds what was sampled."""
        self._journal.discard()

    def _sample(self, keys: list[str], generate: Generate, saved: int) -> set[str | int]:
        """Roll out `keys`, and return those that got a valid reward. `saved` others came from the journal."""
        logger.info("Pre-init: sampling %d prompts; %d were saved by an earlier attempt.", len(keys), saved)
        chunks = [keys[first : first + self._chunk_size] for first in range(0, len(keys), self._chunk_size)]
        rows = ([self._start.data.row(key) for key in chunk] for chunk in chunks)
        rewarded: set[str | int] = set()
        done = 0
        last_line = time.monotonic()
        for chunk, rollouts in zip(chunks, generate(rows), strict=True):
            rewards = self._observer.judge(rollouts)
            observation = self._observer.observe(self._start.origin.step, rewards, rollouts.fetch)
            rewarded.update(observation.groups.keys)
            if not len(self._start.memory.bank):
                raise RetainError("No pre-init rollout had a valid reward. Look for the cause earlier in the log.")
            self._journal.append(rewards)
            self._start.storage.write_out()
            done += len(chunk)
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES or done == len(keys):
                logger.info("Pre-init: %d of %d prompts.", saved + done, saved + len(keys))
                last_line = time.monotonic()
        return rewarded
