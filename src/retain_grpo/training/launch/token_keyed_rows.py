"""Migrates the rows of transcripts that release 0.3.0 stored, whose keys are digests of their tokens.

Those tokens may hold the day's date, so a row is matched with its chat by its text from the chat's first words on. It
keeps its tokens and first log-probabilities, and stops protecting any token that is context today.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from retain_grpo.chats.reader import Chat, home_of, read_chats
from retain_grpo.chats.rows import Limits, RowMaker, stretches_of
from retain_grpo.chats.template import MARKER
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.core.settings import MemorySettings
from retain_grpo.data.keys import chat_of, is_transcript, source_of, transcript_key
from retain_grpo.store.state_file import State
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

# Where a success records its scorer, a transcript's row records its file under this name. Those of 0.3.0 have none.
FILE = "transcript_file"
_SOUGHT_IN = "not_in"  # likewise, the files that lack such a row's chat. A resume need not search them again
_LONGEST_CHANGE_OF_DATE = 16  # in characters


def migrate_rows(
    kept: KeptResponses, paths: Sequence[str], maker: RowMaker, state: State, write_out: Callable[[], None]
) -> None:
    """Give each such row in `kept` the key of its chat in the files `paths`. `state` is that of its checkpoint."""
    files = sorted(home_of(Path(name)).file for name in paths)
    keys = []
    for key in map(str, kept):
        if is_transcript(key) and not chat_of(key) and (kept.entry(key).scored_by or {}).get(_SOUGHT_IN) != files:
            keys.append(key)
    if not keys:
        return
    stored = _StoredTexts(kept, keys, maker)
    named_then = MemorySettings(protect_transcripts=(state.settings or {}).get("protect_transcripts")).transcript_paths
    same_files = {home_of(Path(name)).file for name in named_then}
    sources_of_same_files = set()
    for chat in read_chats(paths):
        if chat.home.file in same_files:
            sources_of_same_files.add(chat.home.source)
        try:
            found = [key for key in stored.keys_of(chat) if key in kept]
            today = maker.rows_of(chat, Limits()) if found else []
        except RetainError:  # the launch names it, if it is to be protected
            continue
        for number, key in enumerate(found):
            row = _narrowed(kept[key], today)
            entry = replace(kept.entry(key), held=row, shape=row.shape, digest=None, scored_by={FILE: chat.home.file})
            kept.remove(key)
            kept.add(transcript_key(chat.home.source, chat.digest, number), entry)
        write_out()

    released = 0
    for key in filter(kept.__contains__, keys):
        if source_of(key) in sources_of_same_files and _SOUGHT_IN not in (kept.entry(key).scored_by or {}):
            kept.remove(key)
            released += 1
        else:
            kept.entry(key).scored_by = {_SOUGHT_IN: files}  # an earlier stage's
    if released:
        logger.warning(
            "%d rows of transcripts that release 0.3.0 stored are let go. Their chats have left the files, or are "
            "written differently now: under another template, or with a system prompt or a mark on a reply that it "
            "did not read. Those that the files hold are protected anew.",
            released,
        )


class _StoredTexts:
    """The texts of stored rows, backwards and sorted, so that those with a given end are neighbours."""

    def __init__(self, kept: KeptResponses, keys: list[str], maker: RowMaker) -> None:
        self._template = maker.template
        self._texts = []
        for key in keys:
            row = kept[key]
            text = self._template.tokenizer.decode(np.concatenate([row.prompt_ids, row.response_ids]))
            self._texts.append((self._backwards(text), key))
        self._texts.sort()

    def keys_of(self, chat: Chat) -> Iterator[str]:
        """The keys of the rows that end with one of the chat's replies."""
        for length, turn in enumerate(chat.turns, start=1):
            if not turn.protected:
                continue
            turns = chat.turns[:length]
            text = self._template.render(turns, chat.arguments)
            marked = self._template.render([replace(turns[0], text=MARKER), *turns[1:]], chat.arguments)
            preamble = "".join(marked.rpartition(MARKER)[0].split())
            tokenizer = self._template.tokenizer
            whole = self._backwards(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)))
            end = whole[: len(whole) - len(preamble) + 1]  # one more, to tell the chat on 1*3 from that on 11*3
            alike = []
            place = bisect.bisect_left(self._texts, (end, ""))
            while place < len(self._texts) and self._texts[place][0].startswith(end):
                stored, key = self._texts[place]
                alike.append((abs(len(stored) - len(whole)), key))
                place += 1
            if alike and min(alike)[0] <= _LONGEST_CHANGE_OF_DATE:
                yield min(alike)[1]

    def _backwards(self, text: str) -> str:
        """Without white space, and the end token that the release added where a template had none."""
        return "".join(text.split()).removesuffix(self._template.tokenizer.eos_token or "")[::-1]


def _narrowed(stored: KeptResponse, today: list[KeptResponse]) -> KeptResponse:
    """`stored`, which protects only those of its tokens that a row of `today` does too."""
    mask = np.zeros(len(stored.response_ids), dtype=bool)
    for row in today:
        for protected, tokens in stretches_of(row):
            if protected and 1 < len(tokens) <= len(mask):
                # The token that ends a turn may have been another.
                windows = sliding_window_view(stored.response_ids, len(tokens))[:, :-1]
                for first in np.flatnonzero((windows == tokens[:-1]).all(axis=1)):
                    mask[first : first + len(tokens)] = True
    mask &= stored.policy_tokens
    return replace(stored, loss_mask=mask) if mask.any() and not mask.all() else stored
