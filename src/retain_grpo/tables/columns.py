"""Which columns of a table hold the question, the answer and the responses."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from retain_grpo.tables.cells import DELIMITER, Row, column_name
from retain_grpo.tables.paths import paths_in
from retain_grpo.util.errors import RetainError
from retain_grpo.util.literals import structure_in

# In order of preference.
QUESTION_COLUMNS = ("problem", "question", "prompt", "query", "input", "instruction")
ANSWER_COLUMNS = (
    *("ground_truth", "answer", "final_answer", "gt", "target", "label", "solution"),
    *("gts", "answers", "answer_key", "expected_answer", "correct"),
)
RESPONSE_COLUMNS = (
    "responses",
    "response",
    "outputs",
    "output",
    "completions",
    "completion",
    "resps",
    "model_response",
)
_MOST_PATHS_SHOWN = 60

_MEDIA_COLUMN = re.compile(
    r"(?:decoded_)?(?:image|img|photo|picture|figure|diagram|video|audio)s?(?:_?\d+|_(?:url|path|file|name|bytes|base64)s?)?"
)
# The braces of a LaTeX command, as in \text{cm}, name no column. A shell passes a typed \n on as two characters.
TEMPLATE_PART = re.compile(r"(?P<newline>\\n(?![a-z]))|\\[a-zA-Z]+(?:\{[^{}]*\})+|\{(?P<column>[^\W\d][\w .-]*)\}")


@dataclass(frozen=True)
class ColumnSettings:
    """The columns that the user chose, named as the flags are. None leaves the choice to the usual names.

    Each may be a path into a nested record, such as `doc.question`.
    """

    question_column: str | None = None
    answer_column: str | None = None
    response_column: str | None = None
    prompt_template: str | None = None

    def __post_init__(self) -> None:
        if self.prompt_template is None:
            return
        if self.question_column is not None:
            raise RetainError("Give --question_column or --prompt_template, not both.")
        if not self.template_columns:
            raise RetainError("--prompt_template names no column. Write one in braces, as in '{body} {question}'.")

    @cached_property
    def template_columns(self) -> list[str]:
        return list(map(column_name, self._in_template()))

    @cached_property
    def paths(self) -> list[str]:
        """The chosen columns that may lie inside another."""
        chosen = [self.question_column, self.answer_column, self.response_column, *self._in_template()]
        return [name for name in chosen if name and "." in name]

    def _in_template(self) -> list[str]:
        return [part["column"] for part in TEMPLATE_PART.finditer(self.prompt_template or "") if part["column"]]

    @property
    def questions(self) -> Sequence[str]:
        return self.template_columns or _named_or(self.question_column, QUESTION_COLUMNS)

    @property
    def answers(self) -> Sequence[str]:
        return _named_or(self.answer_column, ANSWER_COLUMNS)

    @property
    def responses(self) -> Sequence[str]:
        return _named_or(self.response_column, RESPONSE_COLUMNS)

    def is_header(self, names: Iterable[str]) -> bool:
        """Whether these names include a column of questions and one of answers."""
        folded = set(map(column_name, names))
        folded |= {column_name(path) for path in self.paths if column_name(path.partition(".")[0]) in folded}
        if "doc" in folded:  # an evaluation harness's record of the problem
            return True
        return not folded.isdisjoint(self.questions) and not folded.isdisjoint([*self.answers, "reward_model"])


def first_column(row: Row, names: Sequence[str], flag: str, may_be_empty: bool = False) -> str:
    """The first of `names` that the row has. An error advises the user to choose another with `flag`."""
    name = next((name for name in names if name in row), None)
    if name is None:
        missing = f"missing a column named one of {', '.join(names)}"
        raise RetainError(f"{missing}. {found_columns(row)} Choose one with {flag}.")
    if is_empty(row[name]) and not may_be_empty:
        raise RetainError(f"{name} is empty. Fill it in, remove the row, or choose another column with {flag}.")
    return name


def found_columns(row: Row) -> str:
    """A sentence that lists the row's columns, and the paths into them, for an error message."""
    paths = [path for path in paths_in(row) if path != column_name(DELIMITER)]
    return f"It has: {', '.join(paths[:_MOST_PATHS_SHOWN])}{', and more' * (len(paths) > _MOST_PATHS_SHOWN)}."


def media_columns(row: Row) -> list[str]:
    """The row's columns that hold an image, a video or a sound. A bare number under such a name is none."""
    cells = {name: structure_in(row[name]) for name in row if _MEDIA_COLUMN.fullmatch(name)}
    return [name for name, cell in cells.items() if not is_empty(cell) and not isinstance(cell, int | float)]


def holds_text(value: Any) -> bool:
    """Whether a cell has words or formulas in it, at any depth. A CSV file's numbers do not count."""
    if isinstance(value, list | dict):
        return any(map(holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not re.fullmatch(r"\s*(?:-?[\d.]+|(?i:true|false))?\s*", value)


def is_empty(value: Any) -> bool:
    """Whether a cell is null, NaN, blank or an empty list."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip()) or value == []


def _named_or(name: str | None, usual: Sequence[str]) -> Sequence[str]:
    return usual if name is None else [column_name(name)]
