"""Text that is safe for a terminal, and what the offline tools tell the user on stderr."""

import sys
from typing import Any

_SHOWN_CHARACTERS = 1200


def printable(text: str) -> str:
    """The text on one line, and with no control characters for a terminal to obey."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def printable_lines(text: str) -> str:
    """The text with its lines, and with no other control characters."""
    return "\n".join(map(printable, text.split("\n")))


def tell(message: str) -> None:
    print(printable_lines(message), file=sys.stderr)


def warn(message: str) -> None:
    tell(f"retain-grpo: warning: {printable(message)}")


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
