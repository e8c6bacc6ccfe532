"""Columns' names, and the values in a row. pandas saves a list or an object in a cell as text."""

import re
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
IsHeader = Callable[[list[str]], bool]


def column_name(name: Any) -> str:
    """Folds "Ground Truth", "groundTruth" and "ground-truth" together."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))).strip("_").lower()


def folded(row: Row) -> Row:
    return {column_name(name): value for name, value in row.items()}
