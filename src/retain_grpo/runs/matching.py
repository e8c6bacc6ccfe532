"""Tells which known prompt a dumped `input` holds, without the chat template that wrapped it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

_TOKEN = re.compile(r"\d+|[^\W\d]+|\S")
_COUNTERS = 1 << 22
_ANYWHERE = -1  # the landmark of a text too short to have one


class TextIndex:
    """Finds which of many texts stand in a longer one.

    Each text is filed under its landmark, the rarest pair of neighbouring words in it, so a search checks few.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        distinct = dict.fromkeys(filter(str.strip, texts))
        # Counting by hash keeps the memory fixed. A collision only makes a landmark seem less rare.
        frequency = np.zeros(_COUNTERS, dtype=np.int32)
        for text in distinct:
            frequency[np.array(_landmarks(text), dtype=np.int64) % _COUNTERS] += 1
        self._filed: dict[int, list[str]] = defaultdict(list)
        for text in distinct:
            landmarks = np.array(_landmarks(text) or [_ANYWHERE])
            self._filed[int(landmarks[frequency[landmarks % _COUNTERS].argmin()])].append(text)

    def find(self, rendered: str) -> list[str]:
        """The texts whose every line stands in `rendered`, the longest first."""
        pairs = {_ANYWHERE, *map(hash, pairwise(_TOKEN.findall(rendered)))}
        candidates = (text for pair in self._filed.keys() & pairs for text in self._filed[pair])
        found = [text for text in candidates if all(line.strip() in rendered for line in text.splitlines())]
        return sorted(found, key=lambda text: (-len(text), text))


def _landmarks(text: str) -> list[int]:
    """A line's first and last word are avoided: a template may be glued to them, and a preview may cut the first."""
    lines = (_TOKEN.findall(line) for line in text.splitlines())
    return [hash(pair) for words in lines for pair in pairwise(words[1:-1] if len(words) > 3 else words)]
