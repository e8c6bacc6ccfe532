"""Reads the gold answer in a table's cell, and refuses a number that a spreadsheet has made unclear."""

import re
from decimal import Decimal
from typing import Any

from retain_grpo.grading.answers import PLAIN_DIGITS
from retain_grpo.grading.golds import answer_in, as_text, is_list_of_texts
from retain_grpo.util.errors import RetainError
from retain_grpo.util.literals import structure_in

_LONGEST_BARE_SOLUTION = 100


def gold_in_cell(value: Any, column: str, delimiter: str | None, points_may_group: bool = False) -> Any:
    """The gold answer in a table that is not in verl's format. `delimiter` is that of a CSV file, or None.

    `points_may_group` says that in this file 1.125 may be over a thousand.
    """
    if delimiter is not None and is_list_of_texts(listed := structure_in(value)):
        value = listed
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        return value
    if not isinstance(value, str):
        return as_text(value)
    text = value.strip().translate(PLAIN_DIGITS)
    _refuse_if_unclear(text, delimiter, points_may_group)
    if re.fullmatch(r"-?\d{1,3}([ '\u2019\u00a0\u202f]\d{3})+(\.\d+)?", text):
        return re.sub(r"[^\d.-]", "", text)
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][+-]\d{2}", text):  # how spreadsheets write very large and small numbers
        return format(Decimal(text), "f")
    stated = answer_in(text)
    if stated is None and column == "solution" and len(text) > _LONGEST_BARE_SOLUTION:
        raise RetainError("the solution has no \\boxed{} or ####. Name the answer's column with --answer_column.")
    return stated or text


def shows_decimal_points(cell: Any) -> bool:
    """Whether a file with this number in it cannot be grouping thousands with points: 0.5, or 2500."""
    return re.fullmatch(r"-?(?:\d{4,}(?:\.\d+)?|0\.\d+|\d+\.(?:\d{1,2}|\d{4,}))", str(cell)) is not None


def _refuse_if_unclear(text: str, delimiter: str | None, points_may_group: bool) -> None:
    if re.fullmatch(r"(?i)n/a|nan|null|#[A-Z/0]+[!?]?", text):
        raise RetainError(f"{text!r} stands for a missing answer. Fill it in, or remove the row.")
    if delimiter is None:
        return
    fewest_points = 1 if points_may_group else 2
    if delimiter != "," and re.fullmatch(rf"-?([\d.\s]+,\d+|[1-9]\d{{0,2}}(\.\d{{3}}){{{fewest_points},}})", text):
        raise RetainError(
            f"in {text!r} it is unclear which mark is the decimal point. Save the file with commas between "
            "cells and points in numbers, or as JSON."
        )
    if re.fullmatch(r"\([\d.]+\)|[\d.]+-", text):
        raise RetainError(f"{text!r} may be a negative number. Write it with a leading minus, or inside $...$.")
