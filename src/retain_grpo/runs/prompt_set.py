"""The one form that histories, dumps and evaluations are read into."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from retain_grpo.runs.falls import Falls, Window, search_falls
from retain_grpo.util.types import Bools, Floats, Ints

TRAINING = "training"
VALIDATION = "validation"
UNKNOWN_SOURCE = "(unknown)"


@dataclass(frozen=True)
class Response:
    step: int
    right: bool
    text: str


# (prompt, first step, last step, whether a right one is preferred) -> a response from those steps, if there is one.
FindResponse = Callable[[int, int, int, bool], Response | None]


@dataclass
class PromptSet:
    """Prompts that were sampled again and again in one way: in training, in validation, or by `eval`.

    `prompts` has `key`, `source`, `trained` and `protected`, and a prompt is the number of its row. `visits` has
    `prompt`, `step`, `count` (1 or more) and `successes`, ordered by prompt and then by step.
    """

    name: str
    prompts: pd.DataFrame
    visits: pd.DataFrame
    text_of: Callable[[int], str]
    find_response: FindResponse | None = None

    @cached_property
    def falls(self) -> Falls:
        return search_falls(self.visits, len(self.prompts))

    @cached_property
    def length(self) -> Ints:
        """Each prompt's number of visits."""
        return np.bincount(self.visits.prompt, minlength=len(self.prompts))

    @cached_property
    def first(self) -> Ints:
        """The row of `visits` at which each prompt's begin."""
        return self.length.cumsum() - self.length

    @cached_property
    def never_solved(self) -> Bools:
        return (self.length > 0) & (self.total("successes", Window(np.zeros_like(self.length), self.length)) == 0)

    @cached_property
    def first_rate(self) -> Floats:
        return self.rate(Window(np.zeros_like(self.length), self.length.clip(max=1)))

    @cached_property
    def last_rate(self) -> Floats:
        return self.rate(Window((self.length - 1).clip(min=0), self.length))

    @cached_property
    def _columns(self) -> dict[str, Ints]:
        return {name: column.to_numpy() for name, column in self.visits.items()}

    def of_prompt(self, prompt: int, column: str) -> Ints:
        """One prompt's part of a column of `visits`."""
        return self._columns[column][self.first[prompt] : self.first[prompt] + self.length[prompt]]

    def total(self, column: str, window: Window) -> Ints:
        """The sum of a column of `visits` over one window of each prompt."""
        running = np.pad(self._columns[column].cumsum(), (1, 0))
        return running[self.first + window.stop] - running[self.first + window.start]

    def rate(self, window: Window) -> Floats:
        """NaN for an empty window."""
        with np.errstate(invalid="ignore"):
            return self.total("successes", window) / self.total("count", window)


def by_prompt(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows that came in order of step, in the order that `PromptSet.visits` has."""
    return rows.take(rows.prompt.to_numpy().argsort(kind="stable")).reset_index(drop=True)


def plain_prompts(keys: list[str], sources: list[str]) -> pd.DataFrame:
    """`PromptSet.prompts` for files that know nothing of protection."""
    return pd.DataFrame({"key": keys, "source": sources, "trained": True, "protected": False})
