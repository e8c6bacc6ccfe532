"""Our lines in verl's log."""

import logging
import sys

from retain_grpo.util.console import printable_lines


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))  # a message may hold a file's name


logger = logging.getLogger("retain_grpo")
logger.setLevel(logging.INFO)
logger.propagate = False
_handler = logging.StreamHandler(sys.stderr)
_handler.setFormatter(_Formatter("retain-grpo %(levelname)s: %(message)s"))
logger.addHandler(_handler)
