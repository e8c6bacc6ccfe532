"""Which columns of a table hold the question and the answer, and the prompt that they make."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from retain_grpo.tables.cells import DELIMITER, Row, column_name
from retain_grpo.tables.choices import Options
from retain_grpo.util.errors import RetainError
from retain_grpo.util.literals import structure_in

# In order of preference.
QUESTION_COLUMNS = ("problem", "question", "prompt", "query", "input", "instruction")
ANSWER_COLUMNS = (
    *("ground_truth", "answer", "final_answer", "gt", "target", "label", "solution"),
    *("gts", "answers", "answer_key", "expected_answer", "correct"),
)
RESPONSE_COLUMNS = ("responses", "response", "outputs", "output", "completions", "completion")
# A question cannot be answered without these. They stand before it, in this order.
CONTEXT_COLUMNS = ("instruction", "passage", "paragraph", "article", "context", "body")

_MEDIA_COLUMN = re.compile(
    r"(?:decoded_)?(?:image|img|photo|picture|figure|diagram|video|audio)s?(?:_?\d+|_(?:url|path|file|name|bytes|base64)s?)?"
)
# The braces of a LaTeX command, as in \text{cm}, name no column. A shell passes a typed \n on as two characters.
_TEMPLATE_PART = re.compile(r"(?P<newline>\\n(?![a-z]))|\\[a-zA-Z]+(?:\{[^{}]*\})+|\{(?P<column>[^\W\d][\w .-]*)\}")

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class ColumnSettings:
    """Named as the command-line flags are. None leaves the choice to the usual column names."""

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

    @property
    def template_columns(self) -> list[str]:
        parts = _TEMPLATE_PART.finditer(self.prompt_template or "")
        return [column_name(part["column"]) for part in parts if part["column"]]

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
        folded = set(map(column_name, names))
        return not folded.isdisjoint(self.questions) and not folded.isdisjoint([*self.answers, "reward_model"])


@dataclass(frozen=True)
class Prompt:
    text: str
    messages: Messages | None  # None for a bare question
    columns: tuple[str, ...]  # those that it was made from


def prompt_in(row: Row, column: str, options: Options | None) -> Prompt:
    """The prompt whose question is in `column`, with the row's context and options. Column names are folded."""
    question = row[column]
    messages = _messages_in(question)
    if messages is not None:
        return Prompt("\n".join(str(turn["content"]) for turn in messages), messages, (column,))
    if isinstance(question, list) and all(isinstance(part, dict) and "type" in part for part in question):
        question = text_of_parts(question)
    elif column == "input" and isinstance(question, int | float):
        question = str(question)
    if not isinstance(question, str):
        raise RetainError(f"the problem must be text or a list of chat messages, not {str(question)[:60]!r}.")
    text = _clean(question)
    context = {name: _clean(row[name]) for name in CONTEXT_COLUMNS if isinstance(row.get(name), str)}
    text = "\n\n".join([*(part for part in context.values() if part not in text), text])
    columns = (column, *context)
    # Beside a question, `input` is what it asks about, unless it is the same question as a model was given it.
    given = row.get("input")
    is_material = isinstance(given, str | int | float) and not is_empty(given) and question.strip() not in str(given)
    if column in ("problem", "question") and is_material:
        text = f"{text}\n\n{_clean(str(given))}"
        columns += ("input",)
    if options is None:
        return Prompt(text, None, columns)
    return Prompt(options.after(text), None, (*columns, *options.columns))


def prompt_from_template(row: Row, settings: ColumnSettings, options: Options | None) -> Prompt:
    def fill(part: re.Match[str]) -> str:
        if not part["column"]:
            return "\n" if part["newline"] else part[0]
        column = column_name(part["column"])
        if column not in row:
            raise RetainError(f"--prompt_template names {part[0]}, which is no column. {_found(row)}")
        if options is not None and options.columns == (column,):
            return options.listing()
        if isinstance(row[column], list | dict):
            raise RetainError(f"--prompt_template names {part[0]}, which holds a list or an object and not a text.")
        return "" if is_empty(row[column]) else str(row[column])

    text = _clean(_TEMPLATE_PART.sub(fill, settings.prompt_template or ""))
    return Prompt(text, None, tuple(settings.template_columns))


def first_column(row: Row, names: Sequence[str], flag: str) -> str:
    """The first of `names` that the row has. It must not be empty there."""
    name = next((name for name in names if name in row), None)
    if name is None:
        raise RetainError(f"missing a column named one of {', '.join(names)}. {_found(row)} Choose one with {flag}.")
    if is_empty(row[name]):
        raise RetainError(f"{name} is empty. Fill it in, remove the row, or choose another column with {flag}.")
    return name


def media_columns(row: Row) -> list[str]:
    return [name for name in row if _MEDIA_COLUMN.fullmatch(name) and _holds_media(structure_in(row[name]))]


def text_of_parts(parts: list[Any]) -> str:
    """The text of a message whose content is a list of typed parts."""
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise RetainError("a message holds an image or other media, and the offline tools take text prompts only.")
    return "".join(map(str, texts))


def holds_text(value: Any) -> bool:
    """Whether a cell has words or formulas in it, at any depth. A CSV file's numbers do not count."""
    if isinstance(value, list | dict):
        return any(map(holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not re.fullmatch(r"\s*(?:-?[\d.]+|(?i:true|false))?\s*", value)


def is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip()) or value == []


def _holds_media(value: Any) -> bool:
    return not is_empty(value) and not isinstance(value, int | float)


def _messages_in(question: Any) -> Messages | None:
    turns = structure_in(question)
    if not isinstance(turns, list) or not turns:
        return None
    if not all(isinstance(turn, dict) and "content" in turn for turn in turns):
        return None
    return [turn | {"content": _text_of_content(turn["content"])} for turn in turns]


def _text_of_content(content: Any) -> str:
    if isinstance(content, list | dict):
        return text_of_parts(content if isinstance(content, list) else [content])
    return "" if content is None else str(content)  # a turn that only calls a tool has none


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\u00a0", " ").strip())


def _named_or(name: str | None, usual: Sequence[str]) -> Sequence[str]:
    return usual if name is None else [column_name(name)]


def _found(row: Row) -> str:
    return f"It has: {', '.join(name for name in row if name != column_name(DELIMITER))}."
