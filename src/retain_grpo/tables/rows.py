"""Rows from parquet, Arrow, JSON Lines, JSON and CSV files, as people really save them."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from retain_grpo.tables.cells import IsHeader, Row
from retain_grpo.tables.delimited import delimited_rows
from retain_grpo.util.errors import RetainError

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".arrow")
MAX_LINE_CHARACTERS = 256_000_000
_WRAPPERS = ("data", "rows", "problems", "test")


def read_rows(path: Path, is_header: IsHeader) -> Iterator[tuple[str, Row]]:
    """Yield (place, row); the place is for error messages.

    `is_header` says whether some names are the table's columns. That finds a CSV file's header under a title, and
    tells a JSON row from an object that holds the rows.
    """
    if not path.is_file():
        raise RetainError(f"{path} is not a file.")
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise RetainError(f"{path} has an unknown file type. Use one of {', '.join(SUFFIXES)}.")
    try:
        if suffix in (".parquet", ".arrow"):
            # Hugging Face's save_to_disk writes an Arrow stream.
            batches = pa.ipc.open_stream(path) if suffix == ".arrow" else pq.ParquetFile(path).iter_batches(256)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
        elif suffix in (".csv", ".tsv"):
            yield from delimited_rows(path, list(_lines(path)), is_header)
        else:
            yield from _json_rows(path, is_header)
    except (pa.ArrowException, UnicodeError, OSError) as error:
        raise RetainError(f"Cannot read {path}: {error}") from None


def _lines(path: Path) -> Iterator[str]:
    """The lines of a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):  # the bytes that did not decode
                raise RetainError(f"{path}, line {number}, is not UTF-8. Save the file as UTF-8.")
            if len(line) > MAX_LINE_CHARACTERS:
                raise RetainError(
                    f"{path}, line {number}, is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. "
                    "Save the file with one row on each line, or as parquet."
                )
            yield line


def _json_rows(path: Path, is_header: IsHeader) -> Iterator[tuple[str, Row]]:
    """The rows of one JSON document, or of one on each line. `datasets` saves the latter as .json too."""
    first_line = next(filter(str.strip, _lines(path)), "").strip()
    if first_line[:1] + first_line[-1:] in ("{}", "[]", ""):
        for number, line in enumerate(_lines(path), start=1):
            if line.strip():
                yield from _rows_in(line, f"{path}, line {number}", is_header)
    else:
        yield from _rows_in("".join(_lines(path)), str(path), is_header)


def _rows_in(text: str, place: str, is_header: IsHeader) -> Iterator[tuple[str, Row]]:
    """The rows in one JSON value: a row, a list of rows, or an object that holds them."""
    try:
        value = from_json(text.lstrip("\ufeff").rstrip())  # it refuses nesting that would overflow our stack
    except ValueError as error:
        cause = str(error) if "\n" in text.rstrip() else str(error).replace("line 1 ", "")  # `place` has the line
        raise RetainError(f"{place}, is not valid JSON: {cause}.") from None
    if isinstance(value, dict):
        rows = _rows_of_columns(value) if is_header(list(value)) else _wrapped_rows(value, is_header)
        if rows is None:
            yield place, value
            return
        value = rows
    if not isinstance(value, list) or not all(isinstance(row, dict) for row in value):
        raise RetainError(f"{place}: expected objects with named fields.")
    yield from ((f"{place}, item {number}", row) for number, row in enumerate(value, start=1))


def _rows_of_columns(table: dict[str, Any]) -> list[Row] | None:
    """The rows of a table saved by column, as pandas does by default. None if `table` is itself a row."""
    columns = list(table.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[index] for name, column in table.items()} for index in columns[0]]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    # One chat message and a list of one answer make a row.
    if any(isinstance(cell, dict) and "role" in cell for column in columns for cell in column[:1]):
        return None
    return [dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _wrapped_rows(document: dict[str, Any], is_header: IsHeader) -> list[Any] | None:
    """The rows under a key such as `data`, or in pandas' `split` and `index` layouts. None if there are none."""
    names = document.get("columns")
    rows = next((document[key] for key in _WRAPPERS if isinstance(document.get(key), list) and document[key]), None)
    if rows is None:
        keyed = list(document.values())
        return keyed if keyed and all(isinstance(row, dict) and is_header(list(row)) for row in keyed) else None
    if isinstance(names, list) and all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    return rows if isinstance(rows[0], dict) else None
