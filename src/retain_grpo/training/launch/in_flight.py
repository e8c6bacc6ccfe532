"""Keeps several chunks of prompts in the rollout engine, so that it does not drain at each one's longest response."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

# One chunk of long-tailed responses fills about a quarter of an engine until its last is done.
CHUNKS_IN_FLIGHT = 4

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")


def in_flight(
    submit: Callable[[Chunk], Callable[[], Result]], chunks: Iterable[Chunk], at_once: int = CHUNKS_IN_FLIGHT
) -> Iterator[Result]:
    """Each chunk's result, in the order of `chunks` and not of completion, so that a run can be repeated.

    `submit` starts a chunk and returns a function that waits for it.
    """
    waits: deque[Callable[[], Result]] = deque()
    for chunk in chunks:
        waits.append(submit(chunk))
        if len(waits) == at_once:
            yield waits.popleft()()
    while waits:
        yield waits.popleft()()
