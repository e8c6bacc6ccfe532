"""What `doctor` has found, and its way of hearing what the code of a launch says."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger


@dataclass
class Findings:
    """Named tables of facts, and messages by their weight."""

    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # training goes ahead, but perhaps not as the user hopes
    errors: list[str] = field(default_factory=list)  # training would stop

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take in our log lines in place of showing them. A RetainError ends the block, and becomes errors."""
        with patch.object(logger, "filters", [self._take_in]):
            try:
                yield
            except RetainError as error:
                self.errors += str(error).splitlines()

    def _take_in(self, record: logging.LogRecord) -> bool:
        """A log filter that lets nothing through."""
        by_level = {logging.INFO: self.notes, logging.WARNING: self.warnings}
        by_level.get(record.levelno, self.errors).append(record.getMessage())
        return False
