"""Which dataset rows are one prompt.

Stored banks are looked up by these keys, so the recipe is part of the bank format: changing it needs a migration.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from retain_grpo.util.errors import RetainError

PREVIEW_CHARACTERS = 400
_TRANSCRIPT = "|transcript|"  # in the place of the index, which is JSON and so never a bare word


@dataclass(frozen=True)
class Columns:
    """Where a verl dataset keeps the parts that identify a prompt."""

    prompt: str = "prompt"
    media: tuple[str, ...] = ("images", "videos", "audios")

    @property
    def names(self) -> tuple[str, ...]:
        return ("data_source", "extra_info", "reward_model", self.prompt, *self.media)


@dataclass(frozen=True, slots=True)
class PromptIdentity:
    """One prompt as the memory knows it: its key in the bank, and enough to show it to a reader."""

    key: str
    data_source: str
    index: int | str | None
    preview: str
    # For a row with an index and media: its key with the media in the digest. See `told_apart`.
    key_with_media: str | None = None
    is_chat: bool = True  # whether the prompt is a list of messages, as verl needs it to be
    truth_digest: str = ""  # equal where the ground truths are
    question_digest: str = ""  # equal where the texts and the media are, system prompts aside
    has_media: bool = False


def identify(row: Mapping[str, Any], columns: Columns = Columns()) -> PromptIdentity:
    """The prompt that a dataset row holds. Raises RetainError if the row is not in verl's format.

    Its key is `<data_source>|<index as JSON, or nothing>|<digest of prompt and ground truth>`.
    """
    source = str(row.get("data_source") or "")
    index = _plain(_field(row.get("extra_info"), "index"))
    if not isinstance(index, int | str | None):
        raise RetainError(f"extra_info.index must be an integer or a string, not {index!r}.")
    prompt = _plain(row.get(columns.prompt))
    if not prompt:
        raise RetainError(f"The column {columns.prompt!r} is missing or empty.")
    truth = _plain(_field(row.get("reward_model"), "ground_truth"))
    content = [prompt, truth]
    media = [items for name in columns.media if (items := _plain(row.get(name)))]
    preview = text_of(prompt)[-PREVIEW_CHARACTERS:]
    is_chat = isinstance(prompt, list) and all(map(_is_message, prompt))
    turns = [turn for turn in prompt if turn["role"] not in ("system", "developer")] if is_chat else [prompt]
    shown = [*media, *_media_in(turns)] if is_chat else media
    traits = (is_chat, _digest([truth]), question_digest(text_of(turns), shown), bool(shown))
    if index is None:
        return PromptIdentity(f"{source}||{_digest(content + media)}", source, index, preview, None, *traits)
    start = f"{source}|{json.dumps(index)}|"
    with_media = start + _digest(content + media) if media else None
    return PromptIdentity(start + _digest(content), source, index, preview, with_media, *traits)


def question_digest(text: str, media: Sequence[Any] = ()) -> str:
    """A digest of what a user asks. It is in no key, and is never stored."""
    return _digest([text.strip(), *media])


def _media_in(turns: list[dict[str, Any]]) -> list[Any]:
    """The parts of the turns' contents that are not text."""
    parts = chain.from_iterable(turn["content"] for turn in turns if isinstance(turn.get("content"), list))
    return [part for part in parts if isinstance(part, dict) and "text" not in part]


def told_apart(rows: Sequence[PromptIdentity], beside: Iterable[PromptIdentity]) -> list[PromptIdentity]:
    """Return `rows`, with different keys for those that differ only in their images or other media.

    A key with an index leaves the media out, and stored banks hold such keys. So a row gets its `key_with_media` only
    where it would otherwise share a key with another of `rows`, or with one of `beside`.
    """
    first_seen: dict[str, str | None] = {}
    shared = set()
    for row in chain(rows, beside):
        if first_seen.setdefault(row.key, row.key_with_media) != row.key_with_media:
            shared.add(row.key)
    return [replace(row, key=row.key_with_media or row.key) if row.key in shared else row for row in rows]


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" in turn and ("content" in turn or "tool_calls" in turn)


def _digest(content: list[Any]) -> str:
    return hashlib.blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=8).hexdigest()


def source_of(key: str) -> str:
    """The `data_source` in a key, for a prompt whose row is not at hand."""
    return key.partition("|")[0]


class ChatRow(NamedTuple):
    """One of the rows of a protected transcript."""

    digest: str  # of the chat's content
    number: int


def transcript_key(source: str, digest: str, number: int) -> str:
    """The key of a row of a protected transcript. `source` must hold no `|`."""
    return f"{source}{_TRANSCRIPT}{digest}.{number}"


def chat_of(key: str) -> ChatRow | None:
    """What `transcript_key` was given. None for a prompt's key, and for a row that release 0.3.0 named."""
    digest, dot, number = key.partition(_TRANSCRIPT)[2].partition(".")
    return ChatRow(digest, int(number)) if is_transcript(key) and dot else None


def is_transcript(key: str) -> bool:
    """Whether the key is a transcript's, which has no prompt to sample and no reward."""
    return key.startswith(_TRANSCRIPT, key.find("|"))


def _field(struct: Any, name: str) -> Any:
    if isinstance(struct, str):
        raise RetainError(f"Expected a struct with the field {name!r}, not the text {struct[:60]!r}.")
    return struct.get(name) if isinstance(struct, Mapping) else None


def _plain(value: Any) -> Any:
    """One spelling of a value, whichever of pyarrow, pandas or datasets read it."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, float):  # an integer column with nulls comes back as floats
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if isinstance(value, bytes):
        return hashlib.blake2b(value, digest_size=16).hexdigest()
    if isinstance(value, Mapping):  # joining files pads each struct with the other's fields, as nulls
        return {str(name): item for name, raw in value.items() if (item := _plain(raw)) is not None}
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    return _plain(value.tobytes()) if hasattr(value, "tobytes") else str(value)


def text_of(prompt: Any) -> str:
    """The contents of a prompt's messages, one after another."""
    if isinstance(prompt, list):
        return "\n".join(filter(None, map(text_of, prompt)))
    if isinstance(prompt, dict):
        return text_of(prompt.get("content", prompt.get("text", "")))
    return str(prompt)
