"""The one form that histories, dumps and evaluations are read into: a table of prompts and a table of visits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from retain_grpo.util.types import Ints

TRAINING = "training"
VALIDATION = "validation"
UNKNOWN_SOURCE = "(unknown)"


class Response(NamedTuple):
    """One rollout's text, with when it was drawn and whether it was right."""

    step: int
    right: bool
    text: str


@dataclass
class PromptSet:
    """Prompts that were sampled again and again in one way: in training, in validation, or by `eval`.

    A prompt is the number of its row in `prompts`, whose columns are those of `prompt_table`. A visit is one step's
    rollouts of a prompt. `visits` has `prompt`, `step`, `count` (1 or more) and `successes`, ordered by prompt and then
    by step. Where the files show it, `equal_rewards` says whether a visit's rollouts all got one reward.

    `find_response` takes (prompt, first step, last step, whether a right one is preferred). It is None where the files
    hold no responses. `doubt` says why the counts can support no verdict, where that is so.
    """

    name: str
    prompts: pd.DataFrame
    visits: pd.DataFrame
    text_of: Callable[[int], str]
    find_response: Callable[[int, int, int, bool], Response | None] | None = None
    doubt: str | None = None

    def __post_init__(self) -> None:
        self.length = np.bincount(self.visits.prompt, minlength=len(self.prompts))  # each prompt's number of visits
        self.first = self.length.cumsum() - self.length  # the row of `visits` at which each prompt's begin
        self._columns = {name: column.to_numpy() for name, column in self.visits.items()}

    def of_prompt(self, prompt: int, column: str) -> Ints:
        """One prompt's part of a column of `visits`."""
        return self._columns[column][self.first[prompt] : self.first[prompt] + self.length[prompt]]

    def total(self, column: str, start: Ints | int, stop: Ints) -> Ints:
        """Each prompt's sum of a column of `visits`, from its visit `start` up to its visit `stop`. (prompts,)."""
        running = np.pad(self._columns[column].cumsum(), (1, 0))
        return running[self.first + stop] - running[self.first + start]


def by_prompt(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows that came in order of step, in the order that `PromptSet.visits` has."""
    return rows.sort_values("prompt", kind="stable", ignore_index=True)


def prompt_table(keys: Iterable[str], sources: Iterable[str]) -> pd.DataFrame:
    """`PromptSet.prompts`, with what only some files know at its defaults.

    `unanchored` marks a protected prompt that has no kept response, and `slip` is that of a prompt's latest anchor.
    `pooled` marks a dumped text that may stand for several prompts.
    """
    defaults = {"trained": True, "protected": False, "unanchored": False, "slip": np.nan, "pooled": False}
    return pd.DataFrame({"key": keys, "source": sources, **defaults})
