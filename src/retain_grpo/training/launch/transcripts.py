"""Turns `algorithm.protect_transcripts` into kept responses, which are anchored and never sampled or graded.

A row's key holds the digest of its chat's content. So a chat that the restored memory holds is not written again: it
keeps its tokens and its first log-probabilities, whatever the template, the day or the file's name is now.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from retain_grpo.chats.reader import Home
from retain_grpo.chats.rows import Findings, Limits, RowMaker
from retain_grpo.chats.sample import Chats
from retain_grpo.chats.template import ChatTemplate
from retain_grpo.core.kept import KeptResponses
from retain_grpo.core.memory import PromptMemory
from retain_grpo.data.keys import PREVIEW_CHARACTERS, PromptIdentity, chat_of, source_of, transcript_key
from retain_grpo.training.config.description import template_arguments
from retain_grpo.training.launch.origin import Kind, Origin
from retain_grpo.training.launch.token_keyed_rows import FILE, migrate_rows
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_KEY = "algorithm.protect_transcripts"


def keep_transcripts(
    memory: PromptMemory,
    chats: Chats,
    config: DictConfig,
    tokenizer: "PreTrainedTokenizerBase",
    origin: Origin,
    write_out: Callable[[], None],
) -> dict[str, PromptIdentity]:
    """Keep the rows of the sample of `chats`, and return those by key, as a reader is to be shown them.

    `write_out` moves kept tokens from memory to the run's disk.
    """
    if not chats.homes:
        return {}
    kept = memory.kept
    model = config.actor_rollout_ref.model
    rollout = config.actor_rollout_ref.rollout
    limits = Limits(rollout.prompt_length, rollout.response_length)
    names = f"data.max_prompt_length={limits.prompt} and data.max_response_length={limits.response}"
    findings = Findings()
    try:
        template = ChatTemplate(tokenizer, model.get("custom_chat_template"), template_arguments(config))
        maker = RowMaker(template, model.path)
        migrate_rows(kept, memory.settings.transcript_paths, maker, origin.state, write_out)
        held = _follow_the_files(kept, chats, is_new_stage=origin.kind is Kind.EARLIER_STAGE)
        restored = len(held)
        new = [chat for chat in chats.sample if chat.digest not in held]
        for chat, rows in maker.rows_of_all(new, limits, findings):
            held[chat.digest] = [transcript_key(chat.home.source, chat.digest, number) for number in range(len(rows))]
            for key, row in zip(held[chat.digest], rows, strict=True):
                kept.keep(key, replace(row, step=origin.step, scored_by={FILE: chat.home.file}))
            write_out()
        warnings = findings.warnings(names, any_protected=bool(held))
    except RetainError as error:
        raise RetainError(f"Cannot use {_KEY}: {error}") from None
    for warning in warnings:
        logger.warning("%s: %s", _KEY, warning)
    logger.info("%d chats of %s are protected. The memory held %d of them already.", len(held), _KEY, restored)

    shown = {}
    for chat in chats.sample:
        preview = "\n".join(turn.text for turn in chat.turns if turn.text)[-PREVIEW_CHARACTERS:]
        for key in held.get(chat.digest, ()):
            shown[key] = PromptIdentity(key, source_of(key), None, preview)
    return shown


def _follow_the_files(kept: KeptResponses, chats: Chats, is_new_stage: bool) -> dict[str, list[str]]:
    """Bring the restored rows in line with the run's files, and return the keys of each chat that those still hold.

    A chat is let go only if the files mark it as unwanted, or it was taken out of one of them. Any other is an earlier
    stage's, and stays.
    """
    held = defaultdict(list)
    absent = {}
    for key in list(map(str, kept)):
        if (row := chat_of(key)) is None:
            continue
        if row.digest not in chats.homes:
            absent[key] = row.digest
            continue
        home = chats.homes[row.digest]
        entry = kept.entry(key)
        entry.scored_by = {FILE: home.file}
        current = transcript_key(home.source, *row)
        held[row.digest].append(current)
        if current != key:
            kept.remove(key)
            kept.add(current, entry)

    named = set(chats.homes.values())
    # A new stage may have wholly other chats under the old path. That is another file, and not an edit.
    edited = {chats.homes[digest] for digest in held} if is_new_stage else named
    released = 0
    for key, digest in absent.items():
        home = Home(source_of(key), (kept.entry(key).scored_by or {}).get(FILE, ""))
        if home in edited or digest in chats.marked:
            kept.remove(key)
            released += 1
        elif home in named:
            kept.entry(key).scored_by = {FILE: None}
    if released:
        logger.warning(
            "%d rows of transcripts that the memory held are no longer protected, since their chats were changed in "
            "the files of %s, or taken out.",
            released,
            _KEY,
        )
    return dict(held)
