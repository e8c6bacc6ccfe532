"""Rows of CSV and TSV files. A misplaced quotation mark never swallows a row."""

import csv
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from retain_grpo.tables.cells import DELIMITER, IsHeader, Row, column_name
from retain_grpo.util.errors import RetainError
from retain_grpo.util.progress import progress

_TITLE_ROWS = 10


def delimited_rows(path: Path, lines: list[str], is_header: IsHeader) -> Iterator[tuple[str, Row]]:
    """Yield (place, row) for each row under the header. An empty cell is None."""
    csv.field_size_limit(2**31 - 1)
    names, delimiter, header_line = _find_header(path, lines, is_header)
    body = progress(lines[header_line:], "Reading", "line")
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    done = header_line  # lines before the row that is being read
    try:
        for raw_cells in reader:
            if _are_whole_rows(lines[done : header_line + reader.line_num], delimiter, len(names)):
                raise csv.Error("it closes in a later row")
            place = f"{path}, line {done + 1}"
            done = header_line + reader.line_num
            cells = [cell.strip() for cell in raw_cells]
            if any(cells[len(names) :]):
                raise RetainError(f"{place}, has more cells than the header. Quote the text that holds {delimiter!r}.")
            if any(cells) and [cell.lstrip("\ufeff") for cell in cells] != names:  # joined files repeat the header
                row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
                yield place, row | {DELIMITER: delimiter}
    except csv.Error as error:
        raise RetainError(
            f"{path}, line {done + 1}, has a quotation mark that does not close at the very end of its cell ({error}). "
            'Put the whole cell in quotes and double those inside it (""), or save the file as JSON.'
        ) from None


def _find_header(path: Path, lines: list[str], is_header: IsHeader) -> tuple[list[str], str, int]:
    """The columns' names, the delimiter, and the header's line, counted from 1."""
    for (number, line), delimiter in product(enumerate(lines[:_TITLE_ROWS], start=1), ",;\t|"):
        names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        if is_header(names):
            folded = [column_name(name) for name in names if name]
            if len(set(folded)) < len(folded):
                raise RetainError(f"{path} has two columns with the same name.")
            return names, delimiter, number
    raise RetainError(
        f"{path} has no header row with the columns that we need. It begins with {''.join(lines[:1])[:80]!r}. "
        "Add a header, or name the columns with --question_column and --answer_column."
    )


def _are_whole_rows(lines: list[str], delimiter: str, columns: int) -> bool:
    """Whether two stray quotation marks have paired up across lines that are each a row. That is valid CSV."""
    if len(lines) == 1 or any(line.count(delimiter) != columns - 1 for line in lines):
        return False
    # Prose has commas too, but its lines seldom all end in a comma and a number.
    return delimiter == "\t" or all(re.search(rf'{re.escape(delimiter)}"?-?[\d./]*\d"?$', line) for line in lines)
