"""What the offline tools tell the user on stderr."""

import sys
from typing import Any

from retain_grpo.util.table import printable

_SHOWN_CHARACTERS = 1200


def warn(message: str) -> None:
    print(f"retain-grpo: warning: {printable(message)}", file=sys.stderr)


def show_first_problem(name: str, prompt: str, ground_truth: Any) -> None:
    """Print a dataset's first prompt and gold answer, so that a wrong column is seen before work is spent on it."""
    print(printable(f"{name}: the first prompt is"), file=sys.stderr)
    for line in shortened(prompt, _SHOWN_CHARACTERS).split("\n"):
        print(f"    {printable(line)}", file=sys.stderr)
    print(f"and its gold answer is\n    {printable(shortened(str(ground_truth), _SHOWN_CHARACTERS))}", file=sys.stderr)


def shortened(text: str, limit: int) -> str:
    """The text, without its middle if it has more than `limit` characters."""
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} [...] {text[-half:]}"
