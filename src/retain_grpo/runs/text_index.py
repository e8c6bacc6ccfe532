"""Narrows down which of many known texts may stand in a longer one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

_LANDMARK_SIZES = (16, 4, 2, 1)
_TEXTS_ON_A_SHELF = 2
_COUNTERS = 1 << 22


@dataclass(slots=True)
class _Shelf:
    """Some texts that share the landmarks on the way here. Later ones stand `below`, under their next landmark."""

    texts: list[int] = field(default_factory=list)
    below: dict[str, "_Shelf"] = field(default_factory=dict)


class TextIndex:
    """Finds which of many texts may stand in a longer one, in a time that hardly grows with their number.

    A text is given as its pieces, and is known by its place among the `texts`. Its landmarks are short stretches that
    cover the pieces. It is filed under the rarest, and where others already stand there, under the next rarest too.
    A search follows only the landmarks that it sees, and so gives few texts.
    """

    def __init__(self, texts: Sequence[Sequence[str]]) -> None:
        # Counting by hash keeps the memory fixed. A collision only makes a landmark seem less rare.
        frequency = np.zeros(_COUNTERS, dtype=np.int32)
        for pieces in texts:
            frequency[_counters(_landmarks(pieces))] += 1
        self._top = _Shelf()
        self._sizes: set[int] = set()  # of the landmarks in use
        for number, pieces in enumerate(texts):
            landmarks = _landmarks(pieces)
            shelf = self._top
            for position in frequency[_counters(landmarks)].argsort(kind="stable").tolist():
                self._sizes.add(len(landmarks[position]))
                shelf = shelf.below.setdefault(landmarks[position], _Shelf())
                if len(shelf.texts) < _TEXTS_ON_A_SHELF:
                    break
            shelf.texts.append(number)

    def candidates(self, longer: str) -> Iterator[int]:
        """Every text whose pieces all stand in `longer`, and a few others."""
        seen = {longer[start : start + size] for size in self._sizes for start in range(len(longer))}
        shelves = [self._top]
        while shelves:
            below = shelves.pop().below
            for landmark in below.keys() & seen:
                yield from below[landmark].texts
                shelves.append(below[landmark])


def _landmarks(pieces: Sequence[str]) -> list[str]:
    landmarks = []
    for piece in filter(None, pieces):
        size = next(size for size in _LANDMARK_SIZES if size <= len(piece))
        landmarks += [piece[start : start + size] for start in range(0, len(piece) - size, size)]
        landmarks.append(piece[-size:])
    return list(dict.fromkeys(landmarks))


def _counters(landmarks: list[str]) -> list[int]:
    return [hash(landmark) % _COUNTERS for landmark in landmarks]
