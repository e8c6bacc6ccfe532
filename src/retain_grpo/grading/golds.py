"""Reads gold answers: from a table's cell into a `ground_truth`, and from that into the answers that it accepts."""

import json
import re
from decimal import Decimal
from typing import Any

from retain_grpo.grading.answers import boxes, hashed_answer
from retain_grpo.grading.equivalence import PLAIN_DIGITS
from retain_grpo.tables.cells import structure_in
from retain_grpo.util.errors import RetainError

_DELIMITED = re.compile(r"\$\$([^$]+)\$\$|\$((?:\\.|[^$\\])+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_LONGEST_BARE_SOLUTION = 100


def accepted_answers(ground_truth: Any) -> list[str]:
    """Each answer that counts as right. A list holds several, even when it was saved as text."""
    if isinstance(ground_truth, str) and _is_list_of_texts(listed := structure_in(ground_truth)):
        ground_truth = listed
    values = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    if any(isinstance(value, dict | list) for value in values):
        raise RetainError("the gold answer is a structure, and not a text, a number or a list of those")
    texts = (_as_text(value) for value in values if value is not None)
    answers = [without_delimiters(_answer_in(text) or text) for text in texts if text.strip("$ ")]
    if not answers:
        raise RetainError("the gold answer is empty")
    return list(dict.fromkeys(answers))


def texts_in(ground_truth: Any) -> list[str]:
    """The values anywhere inside a ground truth, as text. One of them should satisfy a function that reads it."""
    if isinstance(ground_truth, dict):
        ground_truth = list(ground_truth.values())
    if isinstance(ground_truth, list):
        return [text for value in ground_truth for text in texts_in(value)]
    listed = structure_in(ground_truth)
    return [str(ground_truth), *(listed if _is_list_of_texts(listed) else [])]


def gold_in_cell(value: Any, column: str, delimiter: str | None, points_may_group: bool = False) -> Any:
    """The gold answer in a table that is not in verl's format. `delimiter` is that of a CSV file, or None.

    `points_may_group` says that in this file 1.125 may be over a thousand.
    """
    if delimiter is not None and _is_list_of_texts(listed := structure_in(value)):
        value = listed
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        return value
    if not isinstance(value, str):
        return _as_text(value)
    text = value.strip().translate(PLAIN_DIGITS)
    _refuse_if_unclear(text, delimiter, points_may_group)
    if re.fullmatch(r"-?\d{1,3}([ '\u2019\u00a0\u202f]\d{3})+(\.\d+)?", text):
        return re.sub(r"[^\d.-]", "", text)
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][+-]\d{2}", text):  # how spreadsheets write very large and small numbers
        return format(Decimal(text), "f")
    stated = _answer_in(text)
    if stated is None and column == "solution" and len(text) > _LONGEST_BARE_SOLUTION:
        raise RetainError("the solution has no \\boxed{} or ####. Name the answer's column with --answer_column.")
    return stated or text


def shows_decimal_points(cell: Any) -> bool:
    """Whether a file with this number in it cannot be grouping thousands with points: 0.5, or 2500."""
    return re.fullmatch(r"-?(?:\d{4,}(?:\.\d+)?|0\.\d+|\d+\.(?:\d{1,2}|\d{4,}))", str(cell)) is not None


def boxed_values(solution: str) -> list[str]:
    """What a worked solution boxes, each value once."""
    return list(dict.fromkeys(box.content for box in boxes(solution)))


def without_delimiters(gold: str) -> str:
    """`$69$,$84$` as `69,84`, which is how a response would box it. Words between formulas keep their dollars."""
    if not _DELIMITED.search(gold) or not re.fullmatch(r"(?:[\s,;.]|and|or)*", _DELIMITED.sub("", gold)):
        return gold
    return _DELIMITED.sub(lambda found: found[found.lastindex or 0].strip(), gold).strip().removesuffix(".")


def _answer_in(solution: str) -> str | None:
    return ", ".join(boxed_values(solution)) or hashed_answer(solution)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):  # never in e-notation, which verl's scorers would compare as text
        return str(int(value)) if value.is_integer() else format(Decimal(repr(value)), "f")
    return json.dumps(value, default=str).strip('"')


def _is_list_of_texts(value: Any) -> bool:
    """A list of bare numbers does not count: [1, 2] is an interval."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _refuse_if_unclear(text: str, delimiter: str | None, points_may_group: bool) -> None:
    if re.fullmatch(r"(?i)n/a|nan|null|#[A-Z/0]+[!?]?", text):
        raise RetainError(f"{text!r} stands for a missing answer. Fill it in, or remove the row.")
    if delimiter is None:
        return
    fewest_points = 1 if points_may_group else 2
    if delimiter != "," and re.fullmatch(rf"-?([\d. ]+,\d+|[1-9]\d{{0,2}}(\.\d{{3}}){{{fewest_points},}})", text):
        raise RetainError(
            f"in {text!r} it is unclear which mark is the decimal point. Save the file with commas between "
            "cells and points in numbers, or as JSON."
        )
    if re.fullmatch(r"\([\d.]+\)|[\d.]+-", text):
        raise RetainError(f"{text!r} may be a negative number. Write it with a leading minus, or inside $...$.")
