"""Takes up the right responses of a precomputed bank, so that a run from it keeps what pre-init would have."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.memory import PromptMemory
from retain_grpo.store import provenance, right_responses
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def keep_right_responses(
    memory: PromptMemory,
    stored: PromptMemoryBank,
    path: Path,
    config: DictConfig,
    tokenizer: "PreTrainedTokenizerBase | None",
    write_out: Callable[[], None],
) -> None:
    """Keep those responses beside the bank `stored`, from `path`, that this run could have sampled itself.

    `write_out` moves kept tokens from memory to the run's disk.
    """
    if not memory.settings.keeps_responses or stored.measured_with.get(right_responses.COUNT) == 0:
        return
    if right_responses.COUNT not in stored.measured_with:
        logger.warning("%s has no right responses with it, so a prompt has none until the run solves it.", path)
        return
    source, responses = right_responses.read(path, stored)
    if tokenizer is None:  # `doctor`, which cannot tell whether they fit
        return
    same_template = stored.measured_with.get("chat_template") == memory.bank.measured_with["chat_template"]
    if source.tokenizer != provenance.describe_tokenizer(tokenizer) or not same_template:
        logger.warning("%s was made with another tokenizer or chat template, so only its means are used.", path)
        return

    rollout = config.actor_rollout_ref.rollout
    trained = set(memory.scheduler.keys)
    too_long = 0
    for response in responses:
        if response.key not in trained:
            continue
        if len(response.prompt_ids) > rollout.prompt_length or len(response.response_ids) > rollout.response_length:
            too_long += 1
            continue
        memory.keep(response.key, replace(response, step=0))
        memory.kept.draws.record_mean(response.key, stored.mean(response.key))
        write_out()
    logger.info("Kept %d right responses of %s.", len(memory.kept), path)
    if too_long:
        logger.warning(
            "%d right responses of %s are longer than this run's rows, and are left out. Give `precompute` the run's "
            "--max_tokens and --max_prompt_length.",
            too_long,
            path,
        )


def drop_lucky_responses(memory: PromptMemory) -> None:
    """Hold a precomputed bank's responses to `keep_max_luck`, as pre-init's are. The guessable must be known."""
    for key, needed in memory.guessable.items():
        if key not in memory.kept or key in memory.protected:
            continue
        rollouts = memory.bank.group_size
        if memory.bank.pools_visits:  # one success in a pair is not four in eight
            rollouts = memory.bank.entries([key]).in_full_group[0]
        if round(memory.kept.entry(key).pass_rate * rollouts) < needed:
            memory.kept.remove(key)
