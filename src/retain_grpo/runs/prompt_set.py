"""The one form that histories, dumps and evaluations are read into: a table of prompts and a table of visits."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from retain_grpo.tables.cells import Row
from retain_grpo.util.types import Ints

TRAINING = "training"
VALIDATION = "validation"
UNKNOWN_SOURCE = "(unknown)"
_GOLD_CHARACTERS = 300
_GROUPS_THAT_SHOW_FILTERING = 200
# How two visits of one step become one.
_JOINED = {
    **dict.fromkeys(("count", "successes", "reward", "cut_off", "tokens", "characters"), "sum"),
    "equal_rewards": "all",
}


class Response(NamedTuple):
    """One rollout's text, with when it was drawn and how it was judged."""

    step: int
    right: bool
    score: float
    text: str
    overlong: bool  # whether DAPO marked it so, as it does any that was cut off


@dataclass
class PromptSet:
    """Prompts that were sampled again and again in one way: in training, in validation, or by `eval`.

    A prompt is the number of its row in `prompts`, whose columns are those of `prompt_table`. A visit is one step's
    rollouts of a prompt. `visits` has `prompt`, `step`, `count` (1 or more) and `successes`, ordered by prompt and then
    by step. Where the files show them, it also has `reward` (their sum, each from 0 to 1), `equal_rewards` (whether all
    got one reward), `cut_off` (the wrong ones that ran out of room), and their summed `tokens` or `characters`.

    `find_response` takes (prompt, first step, last step, whether a right one is preferred). It is None where the files
    hold no responses. `doubt` says why the counts can support no verdict, where that is so.
    """

    name: str
    prompts: pd.DataFrame
    visits: pd.DataFrame
    text_of: Callable[[int], str]
    find_response: Callable[[int, int, int, bool], Response | None] | None = None
    gold_of: Callable[[int], str | None] = lambda _prompt: None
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

    def seems_filtered(self) -> bool:
        """Whether these are training's many visits, each with a right and a wrong rollout, as under filter_groups."""
        visits = self.visits
        is_mixed = (visits.successes > 0) & (visits.successes < visits["count"])
        return bool(self.name == TRAINING and len(visits) >= _GROUPS_THAT_SHOW_FILTERING and is_mixed.all())

    def merged(self, names: Sequence[Hashable]) -> "PromptSet":
        """The set in which the prompts that have one of the `names` are one, with the first's key and text."""
        numbers, distinct = pd.factorize(pd.Series(names, dtype=object))
        if len(distinct) == len(numbers):
            return self
        parts = pd.Series(numbers).groupby(numbers).indices
        firsts = [int(parts[number][0]) for number in range(len(parts))]
        table = self.prompts.iloc[firsts].reset_index(drop=True)
        table["pooled"] = self.prompts.pooled.groupby(numbers).any()
        joined = {name: how for name, how in _JOINED.items() if name in self.visits}
        visits = self.visits.assign(prompt=numbers[self.visits.prompt].astype(np.int32))
        visits = visits.groupby(["prompt", "step"], as_index=False).agg(joined)

        def find_response(prompt: int, start: int, end: int, right: bool) -> Response | None:
            assert self.find_response is not None
            found = filter(None, (self.find_response(part, start, end, right) for part in parts[prompt]))
            return max(found, key=lambda response: (response.right == right, response.step), default=None)

        return PromptSet(
            self.name,
            table,
            visits,
            lambda prompt: self.text_of(firsts[prompt]),
            find_response if self.find_response else None,
            lambda prompt: self.gold_of(firsts[prompt]),
            self.doubt,
        )


class Log(Protocol):
    """A trainer's own record of its rollouts, read into `prompts`. It knows them by their text, and not by our keys."""

    prompts: PromptSet

    def row_of(self, prompt: int) -> Row:
        """What the log has of a prompt: its `input`, and any of `gts`, `data_source` and `index`.

        `index` is there if the log gives a number in place of the text.
        """

    def notes(self) -> list[str]:
        """Sentences on what a reader should know about the counts in `prompts`."""


def by_prompt(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows that came in order of step, in the order that `PromptSet.visits` has."""
    return rows.sort_values("prompt", kind="stable", ignore_index=True)


def prompt_table(keys: Iterable[str], sources: Iterable[str]) -> pd.DataFrame:
    """`PromptSet.prompts`, with what only some files know at its defaults.

    `unanchored` marks a protected prompt that has no kept response, and `slip` is that of a prompt's latest anchor.
    `pooled` marks a dumped text that may stand for several prompts. A dumped prompt's `key` becomes that of its row in
    the data, or in a history, where one is found. `own_key` stays as it is. `copies` has the keys of the other rows in
    the data that the prompt stands for. A held-out prompt that the run protects has its key in the history under
    `protected_as`.
    """
    defaults = {"trained": True, "protected": False, "unanchored": False, "slip": np.nan, "pooled": False}
    table = pd.DataFrame({"key": keys, "source": sources, **defaults})
    return table.assign(own_key=table.key, copies=[()] * len(table), protected_as=None)


def gold_text(truth: object) -> str | None:
    """A ground truth as a reader is shown it. A long one, such as a program's unit tests, is cut."""
    if truth is None:
        return None
    text = str(truth)
    return text if len(text) <= _GOLD_CHARACTERS else f"{text[:_GOLD_CHARACTERS]}…"
