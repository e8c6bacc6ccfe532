"""Samples prompts before training, with no gradient. Each chunk is journalled, so a crash does not cost the pass."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from retain_grpo.core.memory import FetchResponses, Observation, PromptMemory
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.success import SuccessRule
from retain_grpo.training.launch.pre_init_journal import PreInitJournal, Ranges
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

_SECONDS_BETWEEN_LINES = 10


class PreInit:
    def __init__(self, run_dir: Path, memory: PromptMemory, success: SuccessRule, checkpoint: Path | None) -> None:
        """`checkpoint` holds the weights that will be sampled, if they are not the model's own."""
        self._memory = memory
        self._journal = PreInitJournal(run_dir, memory, success, checkpoint)

    def run(
        self,
        keys: list[str],
        roll_out: Callable[[list[list[str]]], Iterator[tuple[Rewards, FetchResponses]]],
        ranges: Ranges,
        observe: Callable[[Rewards, FetchResponses], Observation],
        chunk_size: int,
        reuse_earlier: bool,
    ) -> set[str]:
        """Observe one group of each prompt in `keys`. Returns those that got a valid reward."""
        if not keys:
            return set()
        if not reuse_earlier:
            self.discard_journal()
        outstanding = set(keys)
        for rewards, fetch in self._journal.replay(outstanding, ranges):
            outstanding.difference_update(observe(rewards, fetch).groups.keys)
        remaining = [key for key in keys if key in outstanding]
        saved = len(keys) - len(remaining)
        logger.info("Pre-init: sampling %d prompts; %d were saved by an earlier attempt.", len(remaining), saved)

        last_line = time.monotonic()
        starts = range(0, len(remaining), chunk_size)
        chunks = [remaining[start : start + chunk_size] for start in starts]
        for start, chunk, (rewards, fetch) in zip(starts, chunks, roll_out(chunks), strict=True):
            outstanding.difference_update(observe(rewards, fetch).groups.keys)
            if not len(self._memory.bank):
                raise RetainError("No pre-init rollout had a valid reward. Look for the cause earlier in the log.")
            self._journal.append(rewards)
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES or start + len(chunk) == len(remaining):
                logger.info("Pre-init: %d of %d prompts.", saved + start + len(chunk), len(keys))
                last_line = time.monotonic()
        if outstanding:
            example = next(key for key in keys if key in outstanding)
            logger.warning(
                "Pre-init: %d prompts got no valid reward, such as %s. They start unseen.", len(outstanding), example
            )
        return set(keys) - outstanding

    def discard_journal(self) -> None:
        self._journal.discard()
