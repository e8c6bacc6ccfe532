"""Tells which known prompt a dumped `input` holds, without the chat template that wrapped it."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

_TOKEN = re.compile(r"\d+|[^\W\d]+|\S")
_COUNTERS = 1 << 22
_ANYWHERE = -1  # the landmark of a text too short to have one


class TextIndex:
    """Each text is filed under its landmark, the rarest pair of neighbouring words in it, so a search checks few."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts
        # Counting by hash keeps the memory fixed. A collision only makes a landmark seem less rare.
        frequency = np.zeros(_COUNTERS, dtype=np.int32)
        for text in texts:
            frequency[np.array(_landmarks(text), dtype=np.int64) % _COUNTERS] += 1
        self._filed: dict[int, list[int]] = defaultdict(list)
        for position, text in enumerate(texts):
            if text.strip():
                landmarks = np.array(_landmarks(text) or [_ANYWHERE])
                self._filed[int(landmarks[frequency[landmarks % _COUNTERS].argmin()])].append(position)

    def find(self, rendered: str, admits: Callable[[int], bool] = lambda _position: True) -> list[int]:
        """The positions of the longest admitted texts whose every line stands in `rendered`."""
        pairs = {_ANYWHERE, *map(hash, pairwise(_TOKEN.findall(rendered)))}
        found = [
            position
            for pair in self._filed.keys() & pairs
            for position in self._filed[pair]
            if admits(position) and all(line.strip() in rendered for line in self._texts[position].splitlines())
        ]
        longest = max((len(self._texts[position]) for position in found), default=0)
        return sorted(position for position in found if len(self._texts[position]) == longest)


def _landmarks(text: str) -> list[int]:
    """A line's first and last word are avoided: a template may be glued to them, and a preview may cut the first."""
    lines = (_TOKEN.findall(line) for line in text.splitlines())
    return [hash(pair) for words in lines for pair in pairwise(words[1:-1] if len(words) > 3 else words)]
