"""Which columns of a plain table hold a run's prompts, steps and outcomes, and what their cells mean."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from typing import Any

import numpy as np

from retain_grpo.core.success import SuccessRule
from retain_grpo.data.keys import text_of
from retain_grpo.tables.cells import DELIMITER, Row, column_name
from retain_grpo.util.errors import RetainError
from retain_grpo.util.literals import structure_in

USUAL_NAMES = {
    "prompt": ("prompt",),
    "step": ("step", "global_step", "gen_step"),
    "successes": ("successes",),
    "count": ("count",),
    "response": ("response", "completion", "output"),
    "source": ("data_source", "source"),
    "answer": ("ground_truth", "gts"),  # a column named `answer` may well hold the model's
}
_VERDICTS = ("acc", "accuracy", "success", "correct")
_TOTALS = ("reward", "score")
_ADVANTAGES = ("advantage", "advantages")
_NEVER_REWARDS = (*_ADVANTAGES, "entropy")
_UNLIKELY_REWARDS = (*_NEVER_REWARDS, "num_turns", "solution")  # the other numbers that TRL and ms-swift log
_PARTITIONS = ("split", "run", "run_name", "run_id")
_MISSING = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none")
_NUMBERS = (float, int, Decimal, np.number, np.bool_)
_LARGEST = 999_999_999


@dataclass(frozen=True)
class TableColumns:
    """The columns that a user named, each by its name or by a path such as `info.id`. The others have USUAL_NAMES."""

    prompt_column: str | None = None
    step_column: str | None = None
    successes_column: str | None = None
    count_column: str | None = None
    response_column: str | None = None
    source_column: str | None = None
    answer_column: str | None = None
    names_reward: bool = False  # whether the user gave the success key, which must then be a column even if it is `acc`

    def named(self) -> dict[str, str]:
        """Each name that was given, by its flag."""
        names = {f"--{field.name}": getattr(self, field.name) for field in fields(self)}
        return {flag: name for flag, name in names.items() if isinstance(name, str)}

    def find(self, role: str, names: Iterable[str]) -> str | None:
        """Which of a table's column `names` plays a `role` of USUAL_NAMES, if any."""
        given = getattr(self, f"{role}_column")
        return _first_of(USUAL_NAMES[role] if given is None else [given], names)


@dataclass(frozen=True)
class Layout:
    """The names of one table's columns, as its rows spell them. Without a `reward`, its rows hold counts."""

    prompt: str
    step: str | None
    successes: str | None
    count: str | None
    response: str | None
    source: str | None
    answer: str | None
    reward: str | None = None
    other_rewards: tuple[str, ...] = ()
    trained_on: str | None = None  # all rewards together, in some form, which tells whether a group was tied
    partition: str | None = None  # a column that may part the rows into several runs, or into training and validation
    is_trainers: bool = False  # whether it is a log of completions, as TRL and ms-swift write one


def layout_of(head: Sequence[Row], columns: TableColumns, success_key: str | None, needs_step: bool) -> Layout:
    """The layout of a table that begins with the rows `head`. Raises RetainError where a flag is needed."""
    names = [name for name in dict.fromkeys(name for row in head for name in row) if name != DELIMITER]
    listing = f"Its columns are {', '.join(names)}."
    found: dict[str, Any] = {role: columns.find(role, names) for role in USUAL_NAMES}
    for role, name in found.items():
        if name is None and (given := getattr(columns, f"{role}_column")) is not None:
            raise RetainError(f"--{role}_column names {given!r}, which is no column. {listing}")
        if name is None and (role == "prompt" or (role == "step" and needs_step)):
            raise RetainError(f"it has no column named `{role}`. {listing} Name one with --{role}_column.")
    unclaimed = [name for name in names if name not in found.values()]
    layout = Layout(**found, partition=_first_of(_PARTITIONS, unclaimed))

    has_counts = layout.successes and layout.count
    if success_key and (columns.names_reward or success_key != SuccessRule().success_key):
        if reward := _first_of([str(success_key)], names):
            if columns.successes_column or columns.count_column:
                raise RetainError(
                    "give --success_key if a row is one rollout, or else the columns of counts, not both."
                )
            if column_name(reward) in _NEVER_REWARDS:
                raise RetainError(f"{reward!r} does not say whether a rollout is right. {listing}")
            return _with_reward(layout, head, names, [reward])
        if not has_counts:
            raise RetainError(f"--success_key names {success_key!r}, which is no column. {listing}")
    if has_counts:
        return layout
    if layout.successes or layout.count:
        lacking = "count" if layout.successes else "successes"
        raise RetainError(
            f"it has {layout.successes or layout.count!r} but no `{lacking}`. {listing} Name that with "
            f"--{lacking}_column. If each row is one rollout, name its reward with --success_key."
        )
    unused = [name for name in unclaimed if column_name(name) not in _UNLIKELY_REWARDS]
    if not (rewards := _rewards_among(unused, head, _is_trainers(names), success_key)):
        raise RetainError(
            f"it has neither a reward for each rollout, nor `successes` and `count`. {listing} Name the first with "
            "--success_key, or the others with --successes_column and --count_column."
        )
    return _with_reward(layout, head, names, rewards)


def _rewards_among(names: list[str], head: Sequence[Row], is_trainers: bool, success_key: str | None) -> list[str]:
    """The columns that look like rewards, led by the one that decides success. Raises RetainError if in doubt."""
    numeric = [name for name in names if _holds_numbers(head, name)]
    if is_trainers:  # each is a reward function's, and one named `reward` is no more their sum than the others
        rewards = numeric
        usual = [success_key] if success_key else []
    else:
        usual = [*(_VERDICTS if success_key else ()), *_TOTALS]
        rewards = [name for name in names if "reward" in column_name(name) or column_name(name) in usual]
    if chosen := _first_of(usual, rewards):
        return [chosen, *(name for name in rewards if name != chosen)]
    if len(rewards) != 1 and numeric:
        raise RetainError(f"say which column tells a right rollout, with --success_key: {', '.join(numeric)}.")
    return rewards if len(rewards) == 1 else []


def _with_reward(layout: Layout, head: Sequence[Row], names: list[str], rewards: list[str]) -> Layout:
    """The layout of a table with a row for each rollout, where the first of `rewards` decides success."""
    is_trainers = _is_trainers(names)
    total = _first_of(_ADVANTAGES if is_trainers else _TOTALS, names)
    return replace(
        layout,
        reward=rewards[0],
        other_rewards=tuple(rewards[1:]),
        trained_on=total if total and _holds_numbers(head, total) else rewards[0],
        is_trainers=is_trainers,
    )


def _is_trainers(names: list[str]) -> bool:
    return bool(_first_of(_ADVANTAGES, names) and _first_of(["completion"], names))


def _first_of(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    """The first of the `wanted` that is among the `names`, as those spell it."""
    spellings = {column_name(name): name for name in names} | {name: name for name in names}
    for name in wanted:
        if found := spellings.get(name) or spellings.get(column_name(name)):
            return found
    return None


def _holds_numbers(head: Sequence[Row], name: str) -> bool:
    with suppress(RetainError):
        for row in head:
            number_in(row, name)
        return True
    return False


def number_in(row: Row, name: str) -> float | None:
    """The number in a cell, where true is 1. None if it is missing or not finite. Raises RetainError for a word."""
    value = cell = row.get(name)
    if isinstance(cell, str):
        text = cell.strip().lower()
        if text in _MISSING:
            return None
        if row.get(DELIMITER) == ";":  # which spreadsheets write where the comma is the decimal point
            text = text.replace(",", ".")
        with suppress(ValueError):
            value = text == "true" if text in ("true", "false") else float(text)
    if value is None:
        return None
    if not isinstance(value, _NUMBERS):
        raise RetainError(f"{name!r} must be one number, or true or false, and is {repr(cell)[:60]}.")
    with suppress(OverflowError):
        if math.isfinite(value):
            return float(value)
    return None


def whole_number_in(row: Row, name: str) -> int | None:
    """A step or a count. None if it is missing. Raises RetainError for a fraction, and for what may be one."""
    cell = row.get(name)
    if type(cell) is int and 0 <= cell <= _LARGEST:
        return cell
    if (number := number_in(row, name)) is None:
        return None
    may_be_thousands = isinstance(cell, str) and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell)
    if may_be_thousands or not (number.is_integer() and 0 <= number <= _LARGEST):
        raise RetainError(f"{name!r} must be a whole number from 0 to {_LARGEST:,}, in plain digits, and is {cell!r}.")
    return int(number)


def text_in(cell: Any) -> str | None:
    """A cell's text, which of messages is their contents. None if it is missing."""
    if isinstance(cell, float) and math.isnan(cell):
        return None
    turns = structure_in(cell)  # CSV holds messages as text, and so does TRL's parquet where their fields differ
    if isinstance(turns, list):
        turns = list(map(structure_in, turns))
        if turns and all(isinstance(turn, dict) and turn.keys() & {"role", "content"} for turn in turns):
            return text_of([turn.get("content") or "" for turn in turns])
    if isinstance(cell, dict) and "content" in cell:
        return text_of(cell)
    return None if cell is None else str(cell)
