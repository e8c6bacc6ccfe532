"""Paths into a row's nested records, such as `doc.question` and `outputs.0.text`."""

from collections.abc import Iterator, Sequence
from typing import Any

from retain_grpo.tables.cells import Row, column_name, folded
from retain_grpo.tables.speakers import last_reply
from retain_grpo.util.errors import RetainError
from retain_grpo.util.literals import structure_in

_DEEPEST_SHOWN = 4


def with_paths(row: Row, paths: Sequence[str]) -> Row:
    """The row with a column for each of `paths` that leads to a value. A column of that very name comes first."""
    for path in paths:
        value = _value_at(row, path.split("."))
        if value is not None and column_name(path) not in folded(row):
            row = row | {path: value}
    return row


def paths_in(value: Any, prefix: str = "") -> Iterator[str]:
    """The path of each value in a row. Of a list of records, the first stands for all. A conversation is one value."""
    value = structure_in(value)
    while isinstance(value, list) and value and last_reply(value) is None:
        value = value[0]
    if not isinstance(value, dict) or not value or prefix.count(".") >= _DEEPEST_SHOWN:
        yield prefix
        return
    for name, inner in value.items():
        yield from paths_in(inner, f"{prefix}.{name}" if prefix else str(name))


def _value_at(value: Any, steps: list[str]) -> Any:
    """Where `steps` lead, or None. In a list, a number picks one item, and a name is looked up in every item."""
    if not steps:
        return value
    value = structure_in(value)
    step, *rest = steps
    if isinstance(value, dict):
        return _value_at(folded(value).get(column_name(step)), rest)
    if not isinstance(value, list):
        return None
    if step.removeprefix("-").isdecimal():
        return _value_at(value[int(step)], rest) if -len(value) <= int(step) < len(value) else None
    if last_reply(value) is not None:
        raise RetainError(
            f"a path takes `{step}` from every turn of a conversation, whoever speaks. "
            f"Leave `.{step}` out, or pick one turn, as `.-1.{step}` picks the last."
        )
    found = [_value_at(item, steps) for item in value]
    return [each for each in found if each is not None] or None
