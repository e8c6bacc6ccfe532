"""Lists and objects that were saved as text, as pandas saves them in a CSV file's cell."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

_STRING = r"'[^'\\]*(?:\\.[^'\\]*)*'" + r'|"[^"\\]*(?:\\.[^"\\]*)*"'
# numpy prints an array with no commas. Python would join its strings into one.
_ITEM_AND_GAP = re.compile(rf"({_STRING}|\}})(\s+(?=['\"{{]))?", re.DOTALL)


def structure_in(value: Any) -> Any:
    """The list or dict that a text spells, in JSON or as Python prints it. Any other value is returned as it is."""
    if not isinstance(value, str) or not re.match(r"""\s*[\[{]\s*[-\d'"\[\]{}]""", value):
        return value
    with suppress(ValueError, TypeError):
        return from_json(value)
    with_commas = _ITEM_AND_GAP.sub(lambda found: found[1] + ("," if found[2] else ""), value.strip())
    # literal_eval reads constants only. It runs nothing, and refuses names and calls.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if isinstance(parsed := ast.literal_eval(with_commas), list | dict):
            return parsed
    return value
