"""Makes the prompt of a table's row, from its question, its context and its options."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from retain_grpo.tables.cells import Row, column_name
from retain_grpo.tables.choices import Options
from retain_grpo.tables.columns import TEMPLATE_PART, ColumnSettings, first_column, found_columns, is_empty
from retain_grpo.tables.speakers import ROLES
from retain_grpo.util.errors import RetainError
from retain_grpo.util.literals import structure_in

# A question cannot be answered without these. They stand before it, in this order.
_CONTEXT_COLUMNS = ("instruction", "passage", "paragraph", "article", "context", "body")


@dataclass(frozen=True)
class Prompt:
    """What a row asks."""

    text: str
    columns: tuple[str, ...]  # those that it was made from
    messages: list[dict[str, Any]] | None = None  # None for a bare question


def prompt_in(row: Row, settings: ColumnSettings, options: Options | None) -> Prompt:
    """The prompt of a row whose column names are folded. `options` are those that the row has, if any."""
    if settings.prompt_template is not None:
        text = TEMPLATE_PART.sub(lambda part: _filled(part, row, options), settings.prompt_template)
        return Prompt(_clean(text), tuple(settings.template_columns))
    names = settings.questions
    in_verl_form = isinstance(structure_in(row.get("reward_model")), dict)
    if settings.question_column is None:
        if "prompt" in row and in_verl_form:
            names = ["prompt"]
        elif "instruction" in row and is_empty(row.get("input")):  # an instruction may need no input
            names = [name for name in names if name != "input"]
    column = first_column(row, names, "--question_column")
    messages = _messages_in(row[column])
    # The assistant's last turn is the answer, or a slot for it. verl's own prompts stay as training has them.
    while len(messages) > 1 and messages[-1].get("role") == "assistant" and not in_verl_form:
        messages.pop()
    if messages:
        return Prompt("\n".join(turn["content"] for turn in messages), (column,), messages)
    prompt = _with_context(row, column)
    return prompt if options is None else Prompt(options.after(prompt.text), (*prompt.columns, *options.columns))


def _messages_in(cell: Any) -> list[dict[str, Any]]:
    """A cell's chat messages, with `role` and `content` or ShareGPT's `from` and `value`. Empty if it has none."""
    turns = structure_in(cell)
    if _is_list_with(turns, "from") and _is_list_with(turns, "value"):
        turns = [{"role": chat_role(turn["from"]), "content": turn["value"]} for turn in turns]
    return [turn | {"content": text_of(turn["content"])} for turn in turns] if _is_list_with(turns, "content") else []


def chat_role(speaker: Any) -> str:
    """A turn's role, from ShareGPT's names too. A chat template would drop a turn of an unknown one in silence."""
    if column_name(speaker) not in ROLES:
        raise RetainError(f"a turn is from {str(speaker)[:60]!r}, which is none of {', '.join(ROLES)}.")
    return ROLES[column_name(speaker)]


def _with_context(row: Row, column: str) -> Prompt:
    """The bare question in `column`, with the row's other columns that belong to it."""
    question = row[column]
    if _is_list_with(question, "type") or (column == "input" and isinstance(question, int | float)):
        question = text_of(question)
    if not isinstance(question, str):
        raise RetainError(
            f"the problem must be text or a list of chat messages, not {str(question)[:60]!r}. {found_columns(row)} "
            "Choose one with --question_column."
        )
    text = _clean(question)
    context = {name: _clean(row[name]) for name in _CONTEXT_COLUMNS if isinstance(row.get(name), str)}
    text = "\n\n".join([*(part for part in context.values() if part not in text), text])
    # Beside a question, `input` is what it asks about, unless it is the same question as a model was given it.
    given = row.get("input")
    is_material = isinstance(given, str | int | float) and not is_empty(given) and question.strip() not in str(given)
    if column in ("problem", "question") and is_material:
        return Prompt(f"{text}\n\n{_clean(str(given))}", (column, *context, "input"))
    return Prompt(text, (column, *context))


def _filled(part: re.Match[str], row: Row, options: Options | None) -> str:
    """What takes the place of one part of `--prompt_template`."""
    if not part["column"]:
        return "\n" if part["newline"] else part[0]
    column = column_name(part["column"])
    if column not in row:
        raise RetainError(f"--prompt_template names {part[0]}, which is no column. {found_columns(row)}")
    if options is not None and options.columns == (column,):
        return options.listing()
    if isinstance(row[column], list | dict):
        raise RetainError(f"--prompt_template names {part[0]}, which holds a list or an object and not a text.")
    return "" if is_empty(row[column]) else str(row[column])


def text_of(content: Any) -> str:
    """The text of a message's content, which may be a list of typed parts."""
    if not isinstance(content, list | dict):
        return "" if content is None else str(content)  # a turn that only calls a tool has none
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise RetainError("a message holds an image or other media, and this takes text prompts only.")
    return "".join(map(str, texts))


def _is_list_with(value: Any, field: str) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and field in item for item in value)


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\u00a0", " ").strip())
