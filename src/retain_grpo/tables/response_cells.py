"""Reads the responses in a table's cell: texts, or the objects in which other tools and APIs keep them."""

from typing import Any, NamedTuple

from retain_grpo.tables.prompts import text_of
from retain_grpo.tables.speakers import last_reply
from retain_grpo.util.literals import structure_in


class SavedText(NamedTuple):
    """One response. `truncated` is None unless its object says why it ended."""

    text: str
    truncated: bool | None = None


def responses_in(cell: Any) -> list[SavedText]:
    """The responses in a cell, which may spell its list or object as text. Empty if it holds something else."""
    if not isinstance(cell, str):
        return _responses(cell)
    spelt = structure_in(cell)
    # A response may itself be a JSON object. Those of an API or a tool have one of these fields.
    is_container = isinstance(spelt, list) or (isinstance(spelt, dict) and {"object", "role", "input"} & spelt.keys())
    return (_responses(spelt) if is_container else []) or [SavedText(cell)]


def _responses(value: Any) -> list[SavedText]:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # lm-evaluation-harness has a list for each request, and a task that generates makes one
    items = value if isinstance(value, list) and last_reply(value) is None else [value]
    found = [[SavedText(item)] if isinstance(item, str) else _of_object(item) for item in items]
    return [response for responses in found for response in responses] if all(found) else []


def _of_object(record: Any) -> list[SavedText]:
    if reply := last_reply(record):  # the turns before it are the way there, and a tool's words are no answer
        return [SavedText(text_of(reply.get("content", reply.get("value"))), _is_truncated(reply))]
    if isinstance(record, list) and len(record) == 1 and isinstance(record[0], dict):  # a conversation of one turn
        record = record[0]
    if not isinstance(record, dict):
        return []
    if isinstance(record.get("choices"), list):  # a completion, with one choice for each sample
        return _responses(record["choices"])
    if isinstance(record.get("output"), list):  # the Responses API, which lists reasoning and tool calls too
        messages = [item for item in record["output"] if isinstance(item, dict) and item.get("type") == "message"]
        truncated = record["status"] == "incomplete" if record.get("status") else None
        return [SavedText("\n".join(text_of(message.get("content")) for message in messages), truncated)]
    truncated = _is_truncated(record)
    message = record.get("message") or record
    if isinstance(message, dict) and message.get("role") == "assistant":
        return [SavedText(text_of(message.get("content")), truncated)]
    return [SavedText(response.text, truncated) for response in _responses(record.get("text"))]


def _is_truncated(record: dict[str, Any]) -> bool | None:
    return record["finish_reason"] == "length" if record.get("finish_reason") else None
