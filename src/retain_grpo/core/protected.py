"""The prompts of earlier stages, which have anchored rows of their own."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, islice, zip_longest

import numpy as np

from retain_grpo.util.types import PromptKey


class ProtectedPrompts:
    """An ordered set of prompts, from which anchors are drawn source by source. `sources` names each one's source."""

    def __init__(self, sources: Mapping[PromptKey, str]) -> None:
        self._sources = dict(sources)
        by_source = defaultdict(list)
        for key in sorted(sources, key=str):  # so that a resume draws alike, in whatever order it finds them
            by_source[sources[key]].append(key)
        self._by_source = list(by_source.values())

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[PromptKey]:
        return iter(self._sources)

    def __contains__(self, key: object) -> bool:
        return key in self._sources

    def draw(self, count: int, kept: Container[PromptKey], rng: np.random.Generator) -> list[PromptKey]:
        """At most `count` different prompts that are in `kept`, uniformly within each source.

        The sources take turns, in a random order. So each gets an equal part of any beginning of the list, and what
        a small one cannot fill goes to the others.
        """
        streams = []
        for source in rng.permutation(len(self._by_source)):
            streams.append(key for key in _shuffled(self._by_source[source], rng) if key in kept)
        return _in_turns(streams, count)

    def most_slipped(self, count: int, slips: Mapping[PromptKey, float]) -> list[PromptKey]:
        """At most `count` protected prompts of `slips`: those of each source that have slipped most.

        The sources take turns as in `draw`, in the order in which `slips` first names them.
        """
        by_source = defaultdict(list)
        for key in slips:
            if key in self._sources:
                by_source[self._sources[key]].append(key)
        return _in_turns([sorted(keys, key=slips.__getitem__, reverse=True) for keys in by_source.values()], count)


def _shuffled(keys: list[PromptKey], rng: np.random.Generator) -> Iterator[PromptKey]:
    """A Fisher-Yates shuffle that notes its swaps beside the list, so that it costs only as much as is read of it."""
    swapped: dict[int, PromptKey] = {}
    for first in range(len(keys)):
        chosen = int(rng.integers(first, len(keys)))
        yield swapped.get(chosen, keys[chosen])
        swapped[chosen] = swapped.get(first, keys[first])


def _in_turns(streams: Iterable[Iterable[PromptKey]], count: int) -> list[PromptKey]:
    in_turns = chain.from_iterable(zip_longest(*streams))
    return list(islice((key for key in in_turns if key is not None), count))
