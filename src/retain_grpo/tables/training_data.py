"""verl training files, read without a tokenizer."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.data.keys import Columns, PromptIdentity, identify
from retain_grpo.data.prompts import json_columns, stored_rows
from retain_grpo.tables.cells import Row
from retain_grpo.tables.rows import read_rows
from retain_grpo.util.errors import RetainError


def training_rows(
    paths: Sequence[Path], prompt_key: str, *, like_verl: bool = False
) -> Iterator[tuple[str, Row, PromptIdentity]]:
    """Yield (place, row, the row's prompt) for each row of the files. The place is for error messages.

    `like_verl` gives the values that verl's dataset would, and so always training's keys. It is slower.
    """
    for path in paths:
        empty = True
        rows = read_rows(path, lambda names: prompt_key in names)
        if like_verl and _changes_in_datasets(path):
            rows = _through_datasets(path, list(rows), Columns(prompt_key))
        for place, row in rows:
            try:
                identity = identify(row, Columns(prompt_key))
            except RetainError as error:
                raise RetainError(f"{place}: {error} `retain-grpo convert` makes files in verl's format.") from None
            empty = False
            yield place, row, identity
        if empty:
            raise RetainError(f"{path} has no rows.")


def _changes_in_datasets(path: Path) -> bool:
    """Whether the `datasets` library, which reads verl's data, may give other values than the file spells.

    It guesses the types of a JSON file: beside a gold answer of 7, it reads one of "007" as 7 too.
    """
    if find_spec("datasets") is None or not path.is_file():
        return False
    if path.suffix != ".parquet":
        return path.suffix in (".json", ".jsonl")
    try:
        return bool(json_columns(pq.read_schema(path)))
    except pa.ArrowException:  # read_rows will name the damage
        return False


def _through_datasets(path: Path, rows: list[tuple[str, Row]], columns: Columns) -> Iterator[tuple[str, Row]]:
    """`rows`, with the values that `datasets` reads from their file. They stay as they are if it sees other rows."""
    if not rows:  # `datasets` fails on a file of no bytes, and the caller names a file with no rows
        return
    import datasets
    from datasets.exceptions import DatasetsError

    read = datasets.Dataset.from_parquet if path.suffix == ".parquet" else datasets.Dataset.from_json
    values: list[Row] = []
    with TemporaryDirectory() as cache, redirect_stderr(io.StringIO()), suppress(ValueError, DatasetsError):
        values = list(stored_rows(read(str(path), cache_dir=cache), columns))
    if len(values) != len(rows):
        values = [{}] * len(rows)
    for (place, row), as_read in zip(rows, values, strict=True):
        yield place, row | as_read
