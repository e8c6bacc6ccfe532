"""Who speaks in a conversation that a table's cell holds."""

from typing import Any

from retain_grpo.tables.cells import Row, column_name

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}


def last_reply(value: Any) -> Row | None:
    """The assistant's last turn, if `value` is a conversation. Otherwise None.

    Someone else speaks in a conversation too. A list of the assistant's messages alone is one of samples.
    """
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return None
    replies = list(filter(_is_the_assistants, value))
    return replies[-1] if 0 < len(replies) < len(value) else None


def _is_the_assistants(turn: Row) -> bool:
    speaker = str(turn.get("role") or turn.get("from"))
    return ROLES.get(column_name(speaker)) == "assistant"
