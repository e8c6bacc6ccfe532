"""Tells which known prompt a dumped `input` holds, without the chat template that wrapped it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

# What may be a special token, such as <image>, <|im_end|> or [INST]. verl decodes a prompt without those.
_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,20}\]")
_LANDMARK_SIZES = (16, 4, 2, 1)
_TEXTS_ON_A_SHELF = 2
_COUNTERS = 1 << 22


@dataclass(slots=True)
class _Shelf:
    """Some texts that share the landmarks on the way here. Later ones stand `below`, under their next landmark."""

    texts: list[str] = field(default_factory=list)
    below: dict[str, "_Shelf"] = field(default_factory=dict)


class TextIndex:
    """Finds which of many texts stand in a longer one, in a time that hardly grows with their number.

    A text's landmarks are short stretches that cover it. It is filed under the rarest, and where others already stand
    there, under the next rarest too. A search follows only the landmarks that it sees, and so checks few texts.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        distinct = dict.fromkeys(texts)
        # Counting by hash keeps the memory fixed. A collision only makes a landmark seem less rare.
        frequency = np.zeros(_COUNTERS, dtype=np.int32)
        for text in distinct:
            frequency[_counters(_landmarks(text))] += 1
        self._top = _Shelf()
        self._sizes: set[int] = set()  # of the landmarks in use
        for text in distinct:
            landmarks = _landmarks(text)
            shelf = self._top
            for position in frequency[_counters(landmarks)].argsort(kind="stable").tolist():
                self._sizes.add(len(landmarks[position]))
                shelf = shelf.below.setdefault(landmarks[position], _Shelf())
                if len(shelf.texts) < _TEXTS_ON_A_SHELF:
                    break
            shelf.texts.append(text)

    def find(self, rendered: str) -> list[str]:
        """The texts that stand in `rendered`, special tokens aside. The one that explains most of it comes first."""
        seen = {rendered[start : start + size] for size in self._sizes for start in range(len(rendered))}
        found = [text for text in self._candidates(seen) if all(piece in rendered for piece in _pieces(text))]

        def rank(text: str) -> tuple[int, int, str]:
            dropped = sum(len(token) for token in _TOKEN.findall(text) if token not in rendered)
            return dropped - len(text), dropped, text

        return sorted(found, key=rank)

    def _candidates(self, seen: set[str]) -> Iterator[str]:
        shelves = [self._top]
        while shelves:
            below = shelves.pop().below
            for landmark in below.keys() & seen:
                yield from below[landmark].texts
                shelves.append(below[landmark])


def _pieces(text: str) -> list[str]:
    """The parts of a text that any template leaves whole: its lines, cut at special tokens."""
    return list(filter(None, map(str.strip, _TOKEN.sub("\n", text).splitlines())))


def _landmarks(text: str) -> list[str]:
    landmarks = []
    for piece in _pieces(text):
        size = next(size for size in _LANDMARK_SIZES if size <= len(piece))
        landmarks += [piece[start : start + size] for start in range(0, len(piece) - size, size)]
        landmarks.append(piece[-size:])
    return list(dict.fromkeys(landmarks))


def _counters(landmarks: list[str]) -> list[int]:
    return [hash(landmark) % _COUNTERS for landmark in landmarks]
