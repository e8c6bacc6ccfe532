"""Lists and objects that were saved as text, as pandas saves them in a CSV file's cell."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from retain_grpo.util.errors import RetainError

MAX_NESTING = 100
TOO_DEEP = f"lists and objects are nested deeper than the limit of {MAX_NESTING}."

_STRING = r"'[^'\\]*(?:\\.[^'\\]*)*'" + r'|"[^"\\]*(?:\\.[^"\\]*)*"'
# numpy prints an array with no commas. Python would join its strings into one.
_ITEM_AND_GAP = re.compile(rf"({_STRING}|\}})(\s+(?=['\"{{]))?", re.DOTALL)


def structure_in(value: Any) -> Any:
    """The list or dict that a text spells, in JSON or as Python prints it. Any other value is returned as it is."""
    if not isinstance(value, str) or not re.match(r"""\s*[\[{]\s*[-\d'"\[\]{}]""", value):
        return value
    parsed = None
    try:
        parsed = json.loads(value)
    except RecursionError:
        raise RetainError(TOO_DEEP) from None
    except ValueError:
        with_commas = _ITEM_AND_GAP.sub(lambda found: found[1] + ("," if found[2] else ""), value.strip())
        # literal_eval reads constants only. It runs nothing, and refuses names and calls.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parsed = ast.literal_eval(with_commas)
    check_nesting(parsed)
    return parsed if isinstance(parsed, list | dict) else value


def check_nesting(value: Any) -> None:
    """Refuse a value so deep that copying or saving it would overflow the stack."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, list | tuple | dict)]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise RetainError(TOO_DEEP)
