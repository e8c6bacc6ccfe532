"""The prompts of earlier stages, which have anchored rows of their own."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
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

        def shuffled(keys: list[PromptKey]) -> Iterator[PromptKey]:
            for position in rng.permutation(len(keys)):
                if keys[position] in kept:
                    yield keys[position]

        streams = [shuffled(self._by_source[source]) for source in rng.permutation(len(self._by_source))]
        in_turns = chain.from_iterable(zip_longest(*streams))
        return list(islice((key for key in in_turns if key is not None), count))
