"""Turns `algorithm.protect_transcripts` into kept responses, which are anchored and never sampled or graded."""

import hashlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from omegaconf import DictConfig

from retain_grpo.chats.reader import Transcript, first_of, read_transcripts
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import PromptMemory
from retain_grpo.data.keys import PREVIEW_CHARACTERS, PromptIdentity, is_transcript, source_of, text_of, transcript_key
from retain_grpo.training.config.description import template_arguments
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_KEY = "algorithm.protect_transcripts"


def keep_transcripts(
    memory: PromptMemory,
    config: DictConfig,
    tokenizer: "PreTrainedTokenizerBase",
    step: int,
    write_out: Callable[[], None],
) -> dict[str, PromptIdentity]:
    """Keep the rows of the run's transcripts, and return them by key, as a reader is to be shown them.

    A row that the restored memory holds already keeps its first log-probabilities. `step` is the one that the run goes
    on from, and `write_out` moves kept tokens from memory to the run's disk.
    """
    template = _ChatTemplate(tokenizer, config)
    rollout = config.actor_rollout_ref.rollout
    shown = {}
    faults = []
    too_long = []
    for transcript in read_transcripts(memory.settings.transcript_paths):
        try:
            rows = list(template.rows_of(transcript))
        except RetainError as error:
            faults.append(f"{transcript.place}: {error}")
            continue
        prompt = max(len(row.prompt_ids) for row in rows)
        response = max(len(row.response_ids) for row in rows)
        if prompt > rollout.prompt_length or response > rollout.response_length:
            too_long.append(f"{transcript.place}: a prompt of {prompt} tokens, and {response} after it.")
            continue
        preview = text_of(transcript.messages)[-PREVIEW_CHARACTERS:]
        for row in rows:
            key = transcript_key(transcript.source, _digest_of(row))
            shown[key] = PromptIdentity(key, source_of(key), None, preview)
            if key not in memory.kept:
                memory.kept.keep(key, replace(row, step=step))
        write_out()

    if faults:
        raise RetainError(f"The run's chat template cannot write {len(faults)} chats of {_KEY}.\n{first_of(faults)}")
    limits = f"data.max_prompt_length={rollout.prompt_length} and data.max_response_length={rollout.response_length}"
    if too_long and not shown:
        raise RetainError(f"No chat of {_KEY} fits within {limits}. Raise those.\n{first_of(too_long)}")
    if too_long:
        logger.warning(f"{len(too_long)} chats of {_KEY} exceed {limits}, and are not protected.\n{first_of(too_long)}")
    _release_the_removed(memory, shown)
    return shown


def _release_the_removed(memory: PromptMemory, current: dict[str, PromptIdentity]) -> None:
    """Drop the restored rows that have left their source's files. A source that no file has is an earlier stage's."""
    sources = set(map(source_of, current))
    restored = [key for key in map(str, memory.kept) if is_transcript(key) and key not in current]
    removed = [key for key in restored if source_of(key) in sources]
    for key in removed:
        memory.kept.remove(key)
    if removed:
        logger.warning(
            f"{len(removed)} rows of transcripts that the memory held are no longer protected, since the files of "
            f"{_KEY}, the chat template or the limits on lengths have changed. New rows hold what the model gives now."
        )


def _digest_of(row: KeptResponse) -> str:
    parts = (row.prompt_ids, row.response_ids, row.policy_tokens, [len(row.prompt_ids)])
    return hashlib.blake2b(np.concatenate(parts).astype("<i4").tobytes(), digest_size=8).hexdigest()


class _ChatTemplate:
    """The run's tokenizer and chat template, with the arguments that its prompts get."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", config: DictConfig) -> None:
        self._tokenizer: Any = tokenizer
        self._special_tokens = set(self._tokenizer.added_tokens_decoder)
        custom = config.actor_rollout_ref.model.get("custom_chat_template")
        self._arguments = {"chat_template": custom, **template_arguments(config)}

    def rows_of(self, transcript: Transcript) -> Iterator[KeptResponse]:
        """The chat as rows in which only the assistant's tokens count, each turn after the context that it would have.

        That is one row, unless the template rewrites earlier turns, as Qwen3's drops their reasoning.
        """
        tokens: list[int] = []
        counts: list[bool] = []
        for position, message in enumerate(transcript.messages):
            if message["role"] != "assistant":
                continue
            context, reply = self._turn(transcript, position)
            if context[: len(tokens)] != tokens:
                yield _row(tokens, counts)
                counts = []
            counts += [False] * (len(context) - len(counts)) + [True] * len(reply)
            tokens = context + reply
        yield _row(tokens, counts)

    def _turn(self, transcript: Transcript, position: int) -> tuple[list[int], list[int]]:
        """The tokens before the assistant's turn at `position`, and those that the model would write in it."""
        asked = self._encode(transcript, position, add_generation_prompt=True)
        answered = self._encode(transcript, position + 1, add_generation_prompt=False)
        start = sum(1 for _ in takewhile(bool, map(operator.eq, asked, answered)))  # the tokens that both begin with
        reply = answered[start:]
        while reply and self._tokenizer.decode(reply[-1:]).isspace():  # what stands between two turns
            reply.pop()
        # The tokenizer's own round trip, since it may normalise text.
        content = self._tokenizer.encode(transcript.messages[position]["content"], add_special_tokens=False)
        if not (start and reply) or self._unspaced(content) not in self._unspaced(reply):
            raise RetainError(
                f"it leaves out part of turn {position + 1}, as some templates do with reasoning. Remove that part, or "
                "set actor_rollout_ref.model.custom_chat_template."
            )
        if reply[-1] not in self._special_tokens:  # the template marks no end, but the model must still stop
            reply.append(self._tokenizer.eos_token_id)
        return answered[:start], reply

    def _encode(self, transcript: Transcript, turns: int, add_generation_prompt: bool) -> list[int]:
        arguments = self._arguments | transcript.template_arguments | {"add_generation_prompt": add_generation_prompt}
        try:
            text = self._tokenizer.apply_chat_template(transcript.messages[:turns], tokenize=False, **arguments)
        except Exception as error:  # a template may raise anything
            raise RetainError(f"{error!r}"[:300]) from None
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _unspaced(self, tokens: list[int]) -> str:
        """Templates trim turns, and respace reasoning."""
        return "".join(self._tokenizer.decode(tokens).split())


def _row(tokens: list[int], counts: list[bool]) -> KeptResponse:
    first = counts.index(True)
    return KeptResponse.of(tokens[:first], tokens[first:], loss_mask=counts[first:])
