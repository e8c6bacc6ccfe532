"""Parses and compares mathematics, through math-verify. Importing it takes a second, so only our own grader does.

math-verify's time-outs are off: they return "wrong", and cannot interrupt a long integer operation. `workers` sets the
limit.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify
from sympy import Float, Rational, log

_DECIMAL_PLACES = 6  # math-verify's default, which makes 0.333333 equal to 1/3
_SIGNIFICANT_DIGITS = 4
_WORKING_DIGITS = 15
_MOST_LEADING_ZEROS = 2000
# math-verify would drop anything that looks like a unit, such as the m of 6m and the million of 3 million.
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))

logging.getLogger("math_verify").setLevel(logging.ERROR)


def find_in_prose(text: str) -> str | None:
    """The formula or number that math-verify takes for the answer in `text`, as it is written there."""
    found = parse(text, [_LATEX, ExprExtractionConfig()], extraction_mode="first_match", parsing_timeout=0)
    return found[-1] if found and isinstance(found[-1], str) else None


@lru_cache(maxsize=64)
def parse_latex(latex: str) -> Any | None:
    """`latex` as a sympy object, or None if math-verify cannot parse it."""
    config = replace(_LATEX, boxed_match_priority=0)
    found = parse(f"$\\boxed{{{latex}}}$", [config], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found else None


def same_expression(gold_latex: str, answer_latex: str) -> bool:
    """Whether math-verify finds two formulas equal, at a precision that follows the smallest number in either."""
    gold = parse_latex(gold_latex)
    answer = parse_latex(answer_latex)
    if gold is None or answer is None:
        return False
    zeros = max((_leading_zeros(number) for side in (gold, answer) for number in _numbers(side)), default=0)
    if zeros == _MOST_LEADING_ZEROS and all(getattr(side, "is_number", False) for side in (gold, answer)):
        # Such as 1/2004!, which is past any working precision.
        return gold != 0 and bool(abs((answer / gold).evalf() - 1) < 10**-_DECIMAL_PLACES)
    options = {
        "float_rounding": max(_DECIMAL_PLACES, zeros + _SIGNIFICANT_DIGITS),
        "numeric_precision": _WORKING_DIGITS + zeros,
        "timeout_seconds": 0,
    }
    if verify(gold, answer, **options):
        return True
    # In binary floating point, 4.5 \times 10^{33} is not 45 \times 10^{32}.
    return "." in gold_latex + answer_latex and verify(_exact(gold), _exact(answer), **options)


def _numbers(expression: Any) -> Iterator[Any]:
    """The largest parts of `expression` that have no variable."""
    if getattr(expression, "is_number", False):
        yield expression
        return
    parts = expression if getattr(expression, "is_Matrix", False) and hasattr(expression, "flat") else expression.args
    for part in parts:
        yield from _numbers(part)


def _leading_zeros(number: Any) -> int:
    """The number of zeros between the decimal point and the first digit: 2 for 0.003."""
    try:
        size = abs(number.evalf(strict=True))
        return min(math.floor(-log(size, 10)), _MOST_LEADING_ZEROS) if 0 < size < 1 else 0
    except (ArithmeticError, TypeError, ValueError, AttributeError):  # zero in disguise, or not a number after all
        return 0


def _exact(expression: Any) -> Any:
    """`expression` with its decimals as exact fractions."""
    try:
        return expression.xreplace({number: Rational(str(number)) for number in expression.atoms(Float)})
    except (TypeError, ValueError, AttributeError):  # sympy cannot rebuild all that the parser makes
        return expression
