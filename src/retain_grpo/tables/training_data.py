"""verl training files, read without a tokenizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from retain_grpo.data.keys import Columns, PromptIdentity, identify
from retain_grpo.tables.cells import Row
from retain_grpo.tables.rows import read_rows
from retain_grpo.util.errors import RetainError


def training_rows(paths: Sequence[Path], prompt_key: str) -> Iterator[tuple[str, Row, PromptIdentity]]:
    """Yields (place, row, the prompt that training would take the row for)."""
    for path in paths:
        empty = True
        for place, row in read_rows(path, lambda names: prompt_key in names):
            try:
                identity = identify(row, Columns(prompt_key))
            except RetainError as error:
                raise RetainError(f"{place}: {error} `retain-grpo convert` makes files in verl's format.") from None
            empty = False
            yield place, row, identity
        if empty:
            raise RetainError(f"{path} has no rows.")


def is_chat(prompt: Any) -> bool:
    """Whether `prompt` is the list of messages that verl's dataset needs."""
    return isinstance(prompt, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in prompt
    )
