"""A table of text, for the terminal and the docs."""

from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from retain_grpo.util.console import printable


@dataclass(frozen=True)
class Table:
    """A header and rows, whose cells are already formatted."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def as_markdown(self) -> str:
        """The table in Markdown, padded so that it also reads well as plain text."""
        header, *rows = ([printable(cell).replace("|", "\\|") for cell in row] for row in (self.header, *self.rows))
        return tabulate(rows, header, tablefmt="github", disable_numparse=True)
