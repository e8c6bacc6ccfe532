"""Rows of CSV and TSV files. A misplaced quotation mark never swallows a row."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from retain_grpo.tables.cells import IsHeader, Row, column_name
from retain_grpo.util.errors import RetainError

# A row carries its delimiter under this name: all its cells are text, and a comma may be a decimal point.
DELIMITER = "__delimiter__"
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    line: int  # counted from 1


def delimited_rows(path: Path, lines: list[str], is_header: IsHeader) -> Iterator[tuple[str, Row]]:
    """Yield (place, row) for each row under the header. An empty cell is None."""
    csv.field_size_limit(2**31 - 1)
    try:
        header = _find_header(path, lines, is_header)
        for place, raw_cells in _records(path, lines, header):
            cells = [cell.strip() for cell in raw_cells]
            if not any(cells) or [cell.lstrip("\ufeff") for cell in cells] == header.names:
                continue
            if any(cells[len(header.names) :]):
                raise RetainError(
                    f"{place}, has more cells than the header. Quote the text that holds {header.delimiter!r}."
                )
            row = {name: cell or None for name, cell in zip(header.names, cells, strict=False) if name}
            yield place, row | {DELIMITER: header.delimiter}
    except csv.Error as error:
        raise RetainError(f"Cannot read {path}: {error}") from None


def _find_header(path: Path, lines: list[str], is_header: IsHeader) -> _Header:
    for number, line in enumerate(lines[:_TITLE_ROWS], start=1):
        for delimiter in _DELIMITERS:
            names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if not is_header(names):
                continue
            folded = [column_name(name) for name in names if name]
            if len(set(folded)) < len(folded):
                raise RetainError(f"{path} has two columns with the same name.")
            return _Header(names, delimiter, number)
    raise RetainError(
        f"{path} has no header row with the columns that we need. It begins with {''.join(lines[:1])[:80]!r}. "
        "Add a header, or name the columns with --question_column and --answer_column."
    )


def _records(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[str, list[str]]]:
    """Python's reader repairs bad quoting in silence, so the lines that it took for each record are checked."""
    delimiter = re.escape(header.delimiter)
    cell = rf'(?: *"[^"]*(?:""[^"]*)*" *|(?! *")[^{delimiter}\n]*)'
    well_quoted = re.compile(rf"{cell}(?:{delimiter}{cell})*\s*")
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
    start = header.line
    for cells in reader:
        taken = lines[start : header.line + reader.line_num]
        place = f"{path}, line {start + 1}"
        start += len(taken)
        if well_quoted.fullmatch("".join(taken)) and not _are_whole_rows(taken, header):
            yield place, cells
        elif header.delimiter == "\t" and len(taken) == 1:  # many programs write TSV with no quoting at all
            yield place, taken[0].split("\t")
        else:
            raise RetainError(
                f"{place}, has a quotation mark that does not close at the end of its cell, so rows or text would be "
                'lost. Put the whole cell in quotes and double those inside it (""), or save the file as JSON.'
            )


def _are_whole_rows(lines: list[str], header: _Header) -> bool:
    """Whether two stray quotation marks have paired up across lines that are each a row."""
    if len(lines) == 1 or any(line.count(header.delimiter) != len(header.names) - 1 for line in lines):
        return False
    # Prose has commas too, but its lines seldom all end in a comma and a number.
    ends_in_a_number = re.compile(rf'{re.escape(header.delimiter)}"?-?[\d./]*\d"?$')
    return header.delimiter == "\t" or all(map(ends_in_a_number.search, lines))
