"""The options of a multiple-choice question, and which of them its gold answer names."""

import re
from dataclasses import dataclass
from enum import Enum
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from retain_grpo.tables.cells import Row
from retain_grpo.util.literals import structure_in

_LIST_COLUMNS = ("choices", "options", "answer_choices")
# The names of the columns that hold one option each.
_COLUMN_SERIES = (
    *([prefix + letter for letter in ascii_lowercase] for prefix in ("", "option_", "choice_", "op")),
    *(
        [f"{prefix}{first + position}" for position in range(len(ascii_lowercase))]
        for prefix in ("option", "option_", "choice", "choice_")
        for first in (0, 1)
    ),
)
_INSTRUCTION = "Answer with the letter of the right option."
_INSTRUCTION_FOR_SEVERAL = "Answer with the letters of all the right options, in alphabetical order."


class Naming(Enum):
    """How a file's gold answers name an option."""

    LABEL = "its label"
    INDEX = "its position, counted from 0"
    TEXT = "its text"
    POSITION = "its position, counted from 1"


@dataclass(frozen=True)
class Options:
    """One question's options, and the columns that hold them.

    `labels` are the file's own. The prompt always shows A, B, C and so on.
    """

    columns: tuple[str, ...]
    labels: list[str]
    texts: list[str]
    several_are_right: bool = False

    def listing(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))

    def after(self, question: str) -> str:
        """The question with its options, unless it lists them already."""
        listed = zip(ascii_uppercase, self.texts, strict=False)
        if all(re.search(rf"\b{letter}\W{{1,4}}{re.escape(text)}", question) for letter, text in listed):
            return question
        instruction = _INSTRUCTION_FOR_SEVERAL if self.several_are_right else _INSTRUCTION
        return f"{question}\n\n{self.listing()}\n\n{instruction}"

    def ways_to_name(self, letter: str) -> list[str]:
        """The answers that pick an option: its letter, and its text unless that looks like a letter too."""
        text = self.texts[ascii_uppercase.index(letter)]
        return [letter] if re.fullmatch(r"\W*[A-Za-z]?\W*", text) else [letter, text]

    def letters(self, gold: Any) -> dict[Naming, str]:
        """The letter that `gold` means under each naming that fits it, the likeliest first.

        Several labels, as in "AC" or "C, A", give their letters in order.
        """
        if isinstance(gold, list) and len(gold) == 1:
            gold = gold[0]
        text = str(gold).strip()
        number = int(float(text)) if re.fullmatch(r"\d{1,9}(?:\.0)?", text) else None
        by_position = {Naming.INDEX: number, Naming.POSITION: None if number is None else number - 1}
        by_text = {Naming.TEXT: _position(text, self.texts)}
        positions = {Naming.LABEL: _position(text.strip("().").upper(), self.labels)}
        positions |= by_text | by_position if isinstance(gold, str) else by_position | by_text
        letters = {
            naming: ascii_uppercase[position]
            for naming, position in positions.items()
            if position is not None and 0 <= position < len(self.texts)
        }
        labels = re.sub(r"[\W_]|\band\b", "", text)
        if len(set(labels)) == len(labels) > 1 and labels.isalpha() and set(labels) <= set(self.labels):
            letters[Naming.LABEL] = "".join(sorted(ascii_uppercase[self.labels.index(label)] for label in labels))
        return letters


def options_in(row: Row) -> Options | None:
    """A folded row's options, from one column that lists them or from the columns A, B, C and so on. Or None."""
    for column in _LIST_COLUMNS:
        labelled = _labelled(structure_in(row.get(column)))
        if 2 <= len(labelled) <= len(ascii_uppercase):
            return Options((column,), [label.upper() for label in labelled], list(labelled.values()))
    for series in _COLUMN_SERIES:
        columns = list(takewhile(lambda column: row.get(column) is not None, series))
        # Two or three bare letters are more likely the operands of a sum.
        if len(columns) >= (4 if series[0] == "a" else 2):
            labels = list(ascii_uppercase[: len(columns)])
            return Options(tuple(columns), labels, [str(row[column]).strip() for column in columns])
    return None


def _labelled(cell: Any) -> dict[str, str]:
    """Each option's text by its label. Empty if `cell` holds something else."""
    if isinstance(cell, str):  # "A) 3 B) 8"
        parts = re.split(r"(?:^|[\s,]+)\(?([A-Ja-j]) ?[).:]", cell)
        cell = dict(zip(parts[1::2], parts[2::2], strict=True)) if not parts[0] else None
    elif isinstance(cell, dict) and isinstance(cell.get("text"), list) and isinstance(cell.get("label"), list):
        cell = dict(zip(map(str, cell["label"]), cell["text"], strict=False))
    elif isinstance(cell, list) and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in cell):
        cell = {str(item["label"]): item["text"] for item in cell}
    elif isinstance(cell, list) and len(cell) <= len(ascii_uppercase):
        cell = _without_own_labels(dict(zip(ascii_uppercase, cell, strict=False)))
    if not isinstance(cell, dict) or any(isinstance(text, list | dict) for text in cell.values()):
        return {}
    return {str(label): str(text).strip() for label, text in cell.items() if text is not None}


def _without_own_labels(options: dict[str, Any]) -> dict[str, Any]:
    found = {label: re.match(rf"(?is)\(?{label} ?[).:](.*)", str(text)) for label, text in options.items()}
    bare = {label: text[1] for label, text in found.items() if text}
    return bare if len(bare) == len(options) else options


def _position(wanted: str, among: list[str]) -> int | None:
    return among.index(wanted) if wanted in among else None
