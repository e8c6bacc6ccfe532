"""Holds values that a user typed to the types and bounds of a plain dataclass."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from retain_grpo.util.errors import RetainError

Settings = TypeVar("Settings")


def validated(kind: type[Settings], values: Mapping[str, Any], as_typed: Callable[[str], str]) -> Settings:
    """The dataclass `kind` made from `values`, or a RetainError with one line for each wrong value.

    `as_typed` turns a field's name into the key or flag that the user typed. No text is taken for a number.
    """
    from pydantic import TypeAdapter, ValidationError  # here, since every process of verl imports this module

    try:
        # As JSON, because only there does strict pydantic take a dict for a dataclass, and a list for a tuple.
        return TypeAdapter(kind).validate_json(json.dumps(values, default=str), strict=True)
    except ValidationError as error:
        faults = error.errors()

    expected: dict[str, list[str]] = defaultdict(list)
    for fault in faults:
        if not fault["loc"]:  # the dataclass's own __post_init__, which runs once every field is right
            raise RetainError(str(fault["ctx"]["error"]))
        messages = expected[str(fault["loc"][0])]  # a union gives one for each of its types
        if fault["msg"] not in messages:
            messages.append(fault["msg"])
    lines = [f"{as_typed(name)} cannot be {values[name]!r}. {', or '.join(each)}." for name, each in expected.items()]
    raise RetainError("\n".join(lines).replace(", or Input should be", ", or"))
