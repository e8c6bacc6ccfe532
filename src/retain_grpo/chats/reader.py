"""Chat transcripts from users' files: verl's SFT parquet, or any table with a column of `messages`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retain_grpo.data.keys import Columns
from retain_grpo.tables.cells import Row, folded
from retain_grpo.tables.prompts import chat_role, text_of
from retain_grpo.tables.rows import read_rows
from retain_grpo.util.errors import RetainError
from retain_grpo.util.literals import structure_in

_CHAT_COLUMNS = ("messages", "conversations")  # the second is ShareGPT's
_NAMED_ROWS = 5


@dataclass(frozen=True)
class Transcript:
    """One chat, which ends with a turn of the assistant's."""

    place: str  # its file and row, for messages
    source: str  # the row's `data_source`, or else the file's name
    messages: list[dict[str, Any]]
    template_arguments: dict[str, Any]  # the row's own `tools` and `enable_thinking`, if it has them


def read_transcripts(paths: Sequence[str]) -> Iterator[Transcript]:
    """Yield the files' chats. After the last, raise RetainError if any row was bad, so that one error names them."""
    faults = []
    for path in (Path(name).expanduser() for name in paths):
        empty = True
        for place, row in read_rows(path, lambda names: any(name in names for name in _CHAT_COLUMNS)):
            empty = False
            try:
                transcript = _transcript_in(folded(row), place, path.stem)
            except RetainError as error:
                faults.append(f"{place}: {error}")
            else:
                yield transcript
        if empty:
            raise RetainError(f"{path} has no rows.")
    if faults:
        raise RetainError(f"{len(faults)} rows are not chats that can be protected.\n{first_of(faults)}")


def first_of(lines: Sequence[str]) -> str:
    """The first few of these lines on rows, and how many more there are."""
    more = [f"And {len(lines) - _NAMED_ROWS} more."] if len(lines) > _NAMED_ROWS else []
    return "\n".join([*lines[:_NAMED_ROWS], *more])


def _transcript_in(row: Row, place: str, file_name: str) -> Transcript:
    cell = next((row[name] for name in _CHAT_COLUMNS if row.get(name) is not None), None)
    if cell is None:
        raise RetainError(f"it has no `messages`, only {', '.join(list(row)[:12])}.")
    turns = structure_in(cell)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RetainError("`messages` must be a list of objects, each with a role and content.")
    if any(row.get(name) for name in Columns.media):
        raise RetainError("it has images, video or audio, and only text can be protected.")
    messages = list(map(_message_of, turns))
    replies = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise RetainError("it has no turn of the assistant's.")
    if replies[0] == 0:
        raise RetainError("the assistant speaks first, so its turn has no prompt.")
    if not all(messages[position]["content"].strip() or messages[position].get("tool_calls") for position in replies):
        raise RetainError("a turn of the assistant's is empty.")

    arguments = {name: structure_in(row.get(name)) for name in ("tools", "enable_thinking")}
    given = {name: _without_nulls(value) for name, value in arguments.items() if value not in (None, "", [])}
    return Transcript(place, str(row.get("data_source") or file_name), messages[: replies[-1] + 1], given)


def _message_of(turn: dict[str, Any]) -> dict[str, Any]:
    message = _without_nulls(turn)
    role = chat_role(message.pop("role", None) or message.pop("from", None))
    return message | {"role": role, "content": text_of(message.get("content", message.pop("value", None)))}


def _without_nulls(value: Any) -> Any:
    """Parquet pads each object with the others' fields, and a chat template would write those out."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
