"""Tells which known chat a logged prompt is, without the chat template that wrapped it.

A chat's messages must stand in the logged text whole and in order. What is left over around them is its frame. A
template gives all chats of one shape the same frame, so the run itself shows which that is: the least one, which the
others hold. A longer frame has more question in it.
"""

import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from retain_grpo.runs.dates import undated
from retain_grpo.runs.text_index import TextIndex

# What may be a special token, such as <image>, <|im_end|> or [INST]. verl decodes a prompt without those.
_TOKEN = re.compile(r"<[|\uff5c/]?[^\W\d][^<>\s,]{0,40}>|\[/?[A-Z_]{2,20}\]")
# A log that keeps special tokens has one of these for each patch of a picture.
_MEDIA_TOKEN = re.compile(r"<[\w|/]{0,20}(?:image|vision|video|audio)[\w|]{0,20}>")
_ROLES = tuple(
    spell(role)
    for role in ("user", "assistant", "system", "developer", "model", "human")
    for spell in (str.lower, str.title, str.upper)
)
_ROLE = re.compile(f"(?:{'|'.join(_ROLES)}):?")
_BREAK = re.compile(rf"\n|{_TOKEN.pattern}|{_ROLE.pattern}")
_SPACE = re.compile(r"\s*")
_SPACE_OR_TURN = re.compile(rf"(?:\s|{_BREAK.pattern})*")
_INSIDE_A_WORD = re.compile(r"(?<=\d)\d|(?<=[A-Za-z])[a-z]")
_MOST_RIVALS = 0.25  # chats whose frame does not hold the template's, for each one whose frame does
_SAMPLE = 500

Frame = tuple[str, ...]


class Chat(NamedTuple):
    """A known prompt. A history has one text for all its messages, which is `joined`, and may be `cut` at its start."""

    messages: tuple[str, ...]
    shape: tuple[str, ...] = ()  # all else that decides what a template adds, such as the roles
    joined: bool = False
    cut: bool = False


class Match(NamedTuple):
    """A logged prompt that holds a known chat."""

    chat: Chat | None  # None if it is in doubt whether the prompt is that chat
    spelling: int  # equal for two prompts of a chat that differ in nothing, or in a date of the template's


class _Fit(NamedTuple):
    """How a chat stands in a logged text."""

    explained: int  # characters
    shape: tuple[object, ...]
    frame: Frame
    spelling: int


class Matcher:
    """Is given all of a run's logged prompts, one by one, and then says which of the `chats` each is."""

    def __init__(self, chats: Sequence[Chat]) -> None:
        self._chats = chats
        self._lengths = [sum(len(message.strip()) for message in chat.messages) for chat in chats]
        self._index = TextIndex(list(map(_indexed_pieces, chats)))
        self._best: list[tuple[Chat | None, _Fit] | None] = []
        self._seen: dict[tuple[object, ...], dict[Frame, set[int]]] = defaultdict(lambda: defaultdict(set))
        self._sample: list[str] = []
        self._random = random.Random(0)

    def add(self, logged: str) -> None:
        """Take note of the next prompt, and of the chat that explains most of it."""
        text = _MEDIA_TOKEN.sub("", unicodedata.normalize("NFC", logged))
        if len(self._sample) < _SAMPLE:
            self._sample.append(text)
        elif (place := self._random.randrange(len(self._best) + 1)) < _SAMPLE:
            self._sample[place] = text

        fits: list[tuple[tuple[int, int], int, _Fit]] = []
        for number in sorted(self._index.candidates(_unbroken(text)), key=self._lengths.__getitem__, reverse=True):
            if fits and self._lengths[number] < fits[0][2].explained:
                break
            if fit := _fit(self._chats[number], text):
                # Of two that explain as much, the longer has tokens that the log lacks.
                fits.append(((-fit.explained, self._lengths[number]), number, fit))
                fits.sort()
        if not fits:
            self._best.append(None)
            return
        rank, number, fit = fits[0]
        is_tied = len(fits) > 1 and fits[1][0] == rank
        self._seen[fit.shape][fit.frame].add(number)
        self._best.append((None if is_tied else self._chats[number], fit))

    def matches(self) -> list[Match | None]:
        """For each prompt that was added, its match, or None if it holds no chat."""
        sample = list(map(undated, self._sample))
        templates = {shape: _template_among(frames, sample) for shape, frames in self._seen.items()}
        matches: list[Match | None] = []
        for best in self._best:
            if best is None:
                matches.append(None)
                continue
            chat, fit = best
            matches.append(Match(chat if fit.frame == templates[fit.shape] else None, fit.spelling))
        return matches


def _template_among(frames: dict[Frame, set[int]], sample: list[str]) -> Frame | None:
    """Which of one shape's frames, each given with its chats, is the template's. None if that is in doubt."""
    shortest = min(frames, key=lambda frame: sum(map(len, frame)))
    commonest = max(frames, key=lambda frame: len(frames[frame]))  # in case a chat stands in the template's own words
    for template in (shortest, commonest):
        holding: set[int] = set()
        rivals: set[int] = set()
        for frame, chats in frames.items():
            (holding if all(map(str.__contains__, frame, template)) else rivals).update(chats)
        if len(rivals) <= _MOST_RIVALS * len(holding) and _is_shared(template, sample):
            return template
    return None


def _is_shared(frame: Frame, sample: list[str]) -> bool:
    """Whether most of the run's prompts, known or not, have what the frame has next to its last message."""
    *earlier, before, after = frame
    if roles := list(_ROLE.finditer(before)):
        before = before[roles[-1].start() :]
    elif earlier:  # what ends the turn before is only in the prompts that have one
        before = ""
    return sum(before in text and text.rstrip().endswith(after) for text in sample) > len(sample) / 2


def _fit(chat: Chat, text: str) -> _Fit | None:
    """Find the chat's messages in the text, from the last to the first. None if one is not there."""
    messages = [_pieces(message, text, chat.joined) for message in chat.messages]
    shown = list(filter(None, messages))
    if not shown:
        return None
    gaps: list[str] = []
    spans = []
    turns: list[str] = []
    limit = len(text)
    for place in reversed(range(len(shown))):
        previous = shown[place - 1][-1:] if place else []
        found = _last_place(shown[place], text[:limit], chat, previous)
        if found is None:
            return None
        start, end, turns = found
        gaps = [*turns, _undated_gap(text[end:limit]), *gaps]
        spans.append(text[start:end])
        limit = start
    gaps.insert(0, "" if chat.cut else _undated_gap(text[:limit]))
    explained = sum(len(piece) for pieces in shown for piece in pieces)
    shape = (chat.shape, chat.cut, *map(bool, messages), *turns)
    return _Fit(explained, shape, tuple(map(str.strip, gaps)), hash((*gaps, *spans)))


_undated_gap = lru_cache(maxsize=256)(undated)


def _last_place(pieces: list[str], text: str, chat: Chat, previous: list[str]) -> tuple[int, int, list[str]] | None:
    """Where a message last starts and ends, and the template's marks of a new turn within it, if it is `joined`.

    It may not begin or end inside a word or a number, unless that is a role's name or the `previous` message's end.
    """
    neighbours = (*_ROLES, *previous)
    start = len(text) + 1
    while (start := text.rfind(pieces[0], 0, start + len(pieces[0]) - 1)) >= 0:
        if _INSIDE_A_WORD.match(text, start) and not (chat.cut or text.endswith(neighbours, 0, start)):
            continue
        end = start + len(pieces[0])
        turns = []
        for piece in pieces[1:]:
            between = (_SPACE_OR_TURN if chat.joined else _SPACE).match(text, end)
            assert between is not None, "the pattern may match nothing"
            at = text.rfind(piece, end, between.end() + len(piece))
            lines_run_on = chat.joined and not text[end:at].strip(" ") and not _TOKEN.search(chat.messages[0])
            if at < 0 or lines_run_on:
                break
            if mark := text[end:at].strip():
                turns.append(mark)
            end = at + len(piece)
        else:
            if not _INSIDE_A_WORD.match(text, end) or text.startswith(_ROLES, end):
                return start, end, turns
    return None


def _pieces(message: str, text: str, joined: bool) -> list[str]:
    """The parts of a message that any template leaves whole, given that it drops the tokens that `text` lacks."""
    message = unicodedata.normalize("NFC", message)
    message = _TOKEN.sub(lambda token: token[0] if token[0] in text else "\0", message)
    if joined and message.strip() not in text:  # any line may begin a new turn
        message = message.replace("\n", "\0")
    return list(filter(None, map(str.strip, message.split("\0"))))


def _indexed_pieces(chat: Chat) -> list[str]:
    messages = unicodedata.normalize("NFC", "<s>".join(chat.messages))
    return list(map(_unbroken, _TOKEN.split(messages)))


def _unbroken(text: str) -> str:
    """The text without whatever may part two turns. Its lines run on, so that the index sees their order."""
    return "".join(map(str.strip, _BREAK.split(text)))
