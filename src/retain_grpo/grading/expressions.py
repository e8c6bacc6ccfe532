"""Parses and compares mathematics, through math-verify.

Its own time-outs are off: they return "wrong", and cannot interrupt a long integer operation. `grading` sets the limit.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

_DECIMAL_PLACES = 6  # math-verify's default, which makes 0.333333 equal to 1/3
_SIGNIFICANT_DIGITS = 4
_WORKING_DIGITS = 15
_MOST_LEADING_ZEROS = 2000


@cache
def latex_config() -> Any:
    """math-verify would drop anything that looks like a unit, such as the m of 6m and the million of 3 million."""
    from math_verify import LatexExtractionConfig

    usual = LatexExtractionConfig()
    return replace(usual, normalization_config=replace(usual.normalization_config, units=False))


@lru_cache(maxsize=64)
def parse_latex(latex: str) -> Any | None:
    """A sympy object, or None if math-verify cannot parse `latex`."""
    from math_verify import parse

    config = replace(latex_config(), boxed_match_priority=0)
    found = parse(f"$\\boxed{{{latex}}}$", [config], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found else None


def same_expression(gold_latex: str, answer_latex: str) -> bool:
    """math-verify's verdict, at a precision that follows the smallest number on either side."""
    from math_verify import verify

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
    """Those after the decimal point: 2 for 0.003."""
    from sympy import log

    try:
        size = abs(number.evalf(strict=True))
        return min(math.floor(-log(size, 10)), _MOST_LEADING_ZEROS) if 0 < size < 1 else 0
    except (ArithmeticError, TypeError, ValueError, AttributeError):  # zero in disguise, or not a number after all
        return 0


def _exact(expression: Any) -> Any:
    from sympy import Float, Rational

    try:
        return expression.xreplace({number: Rational(str(number)) for number in expression.atoms(Float)})
    except (TypeError, ValueError, AttributeError):  # sympy cannot rebuild all that the parser makes
        return expression
