"""The prompts that anchors are drawn from, held where a draw can reach them by position."""

from array import array
from collections.abc import Container, Mapping

import numpy as np

from retain_grpo.util.types import Floats, PromptKey

# A weighted draw looks at this many uniform candidates for each that it takes, so its cost does not follow the pool.
CANDIDATES = 16


class DrawPool:
    """The prompts that have a kept response, each at a numbered place, with the means that weight a draw.

    The places have no gaps, so a draw picks numbers from arrays. A removed prompt's place goes to the last prompt.
    """

    def __init__(self) -> None:
        self._keys: list[PromptKey] = []
        self._places: dict[PromptKey, int] = {}
        self._best = array("d")
        self._latest = array("d")
        self._left_out: Container[PromptKey] = ()
        self._drawable = array("b")  # whether each place's prompt is not among those

    def add(self, key: PromptKey) -> None:
        """Give a prompt that is not in the pool the last place."""
        self._places[key] = len(self._keys)
        self._keys.append(key)
        self._best.append(0.0)
        self._latest.append(0.0)
        self._drawable.append(key not in self._left_out)

    def remove(self, key: PromptKey) -> None:
        """Take a prompt out, and move the last prompt to its place."""
        place = self._places.pop(key)
        last = self._keys.pop()
        best = self._best.pop()
        latest = self._latest.pop()
        drawable = self._drawable.pop()
        if last != key:
            self._places[last] = place
            self._keys[place] = last
            self._best[place] = best
            self._latest[place] = latest
            self._drawable[place] = drawable

    def leave_out(self, keys: Container[PromptKey]) -> None:
        """Name the prompts, in the pool yet or not, that are never drawn. They keep their places and their means."""
        self._left_out = keys
        self._drawable = array("b", (key not in keys for key in self._keys))

    def record_mean(self, key: PromptKey, mean: float) -> None:
        """Note a prompt's new mean in the bank. A prompt that is not in the pool is passed over."""
        place = self._places.get(key)
        if place is not None:
            self._best[place] = max(self._best[place], mean)
            self._latest[place] = mean

    def means(self) -> Floats:
        """The best mean that each prompt has had since it joined the pool, and its latest, (places, 2)."""
        return np.column_stack([self._best, self._latest])

    def place(self, key: PromptKey) -> int:
        """A prompt's place. A checkpoint stores it: with the means and the generator's state, it fixes every draw."""
        return self._places[key]

    def set_places(self, places: Mapping[PromptKey, int]) -> None:
        """Reorder the pool by `places`, which names every prompt in it. Only their order matters, so gaps are fine."""
        self._keys = sorted(places, key=places.__getitem__)
        self._best = array("d", (self._best[self._places[key]] for key in self._keys))
        self._latest = array("d", (self._latest[self._places[key]] for key in self._keys))
        self._places = {key: place for place, key in enumerate(self._keys)}
        self.leave_out(self._left_out)

    def draw(self, count: int, rng: np.random.Generator, fall_gamma: float = 0.0) -> list[PromptKey]:
        """Draw at most `count` different prompts, each with the weight `1 + fall_gamma * (best - latest)`."""
        drawable = np.flatnonzero(np.frombuffer(self._drawable, dtype=bool))
        places = rng.choice(drawable, min(len(drawable), CANDIDATES * count if fall_gamma else count), replace=False)
        if fall_gamma:
            falls = np.asarray(self._best)[places] - np.asarray(self._latest)[places]
            # The order in which exponential clocks ring is that of a weighted draw without replacement.
            clocks = rng.exponential(size=len(places)) / (1 + fall_gamma * falls)
            places = places[clocks.argsort()[:count]]
        return [self._keys[place] for place in places.tolist()]
