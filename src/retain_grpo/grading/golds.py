"""The answers that a `ground_truth` accepts."""

import json
import re
from decimal import Decimal
from typing import Any

from retain_grpo.grading.answers import boxes, hashed_answer
from retain_grpo.util.errors import RetainError
from retain_grpo.util.literals import structure_in

_DELIMITED = re.compile(r"\$\$([^$]+)\$\$|\$((?:\\.|[^$\\])+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)


def accepted_answers(ground_truth: Any) -> list[str]:
    """Each answer that counts as right. A list holds several, even when it was saved as text."""
    if isinstance(ground_truth, str) and is_list_of_texts(listed := structure_in(ground_truth)):
        ground_truth = listed
    values = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    if any(isinstance(value, dict | list) for value in values):
        raise RetainError("the gold answer is a structure, and not a text, a number or a list of those")
    texts = (as_text(value) for value in values if value is not None)
    answers = [without_delimiters(answer_in(text) or text) for text in texts if text.strip("$ ")]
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
    return [str(ground_truth), *(listed if is_list_of_texts(listed) else [])]


def boxed_values(solution: str) -> list[str]:
    """What a worked solution boxes, each value once."""
    return list(dict.fromkeys(box.content for box in boxes(solution)))


def without_delimiters(gold: Any) -> Any:
    """A gold answer, or each in a list, as a response would box it: `$69$,$84$` is `69,84`.

    With words between them, formulas keep their dollars.
    """
    if not isinstance(gold, str):
        return list(map(without_delimiters, gold)) if isinstance(gold, list) else gold
    if not _DELIMITED.search(gold) or not re.fullmatch(r"(?:[\s,;.]|and|or)*", _DELIMITED.sub("", gold)):
        return gold
    return _DELIMITED.sub(lambda found: found[found.lastindex or 0].strip(), gold).strip().removesuffix(".")


def answer_in(solution: str) -> str | None:
    """What a worked solution boxes or puts after ####. None if it does neither."""
    return ", ".join(boxed_values(solution)) or hashed_answer(solution)


def as_text(value: Any) -> str:
    """A gold answer of any plain type, as a response would write it."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):  # never in e-notation, which verl's scorers would compare as text
        return str(int(value)) if value.is_integer() else format(Decimal(repr(value)), "f")
    return json.dumps(value, default=str).strip('"')


def is_list_of_texts(value: Any) -> bool:
    """Whether `value` lists several answers. A list of bare numbers does not: [1, 2] is an interval."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)
