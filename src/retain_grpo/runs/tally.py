"""What the readers of trainers' logs share as they count rollouts into visits."""

import hashlib
from collections import Counter
from collections.abc import Callable

import numpy as np

from retain_grpo.runs.prompt_set import PromptSet, Response

NO_ROW = -1


class Omissions:
    """Counts what a reader leaves out, by the reason, and remembers where each reason first applied."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, what: str, place: object, count: int = 1) -> None:
        """`what` begins a sentence, as "Lines left out because they have no score" does."""
        self._counts[what] += count
        self._first.setdefault(what, str(place))

    def sentences(self) -> list[str]:
        """A note for each reason."""
        return [f"{what}: {count:,}. The first is {self._first[what]}." for what, count in self._counts.items()]


def key_of(*parts: object) -> str:
    """The key of a logged prompt, from its text and whatever else tells it from others."""
    spelt = "\0".join(map(str, parts))
    return hashlib.blake2b(spelt.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def latest_response(
    prompts: PromptSet, read: Callable[[int, int, bool], Response], prompt: int, start: int, end: int, right: bool
) -> Response | None:
    """`PromptSet.find_response`, for visits that have an offset, or NO_ROW, under `right_at` and `wrong_at`.

    `read` takes a step, an offset, and whether that response is right.
    """
    steps = prompts.of_prompt(prompt, "step")
    for wanted in (right, not right):
        offsets = prompts.of_prompt(prompt, "right_at" if wanted else "wrong_at")
        if len(found := np.flatnonzero((start <= steps) & (steps <= end) & (offsets != NO_ROW))):
            return read(int(steps[found[-1]]), int(offsets[found[-1]]), wanted)
    return None
