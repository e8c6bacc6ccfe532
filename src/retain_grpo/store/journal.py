"""An append-only JSON Lines file for long jobs that must resume after a kill."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer, check_format, write_text
from retain_grpo.util.lock import Lock
from retain_grpo.util.log import logger
from retain_grpo.util.types import PathLike

Record = dict[str, Any]
# A record's last field is the CRC-32 of the line before it.
_CHECKED_LINE = re.compile(rb'(.*), "crc32": "([0-9a-f]{8})"}\n', re.DOTALL)


class Journal:
    """The finished work of a long job, as a file: a header line with the job's settings, then one record a line.

    Iterate over it for what an earlier attempt did, and `append` the rest. A damaged record is dropped, so records
    must be work that the caller can do again.
    """

    def __init__(self, path: PathLike, name: str, version: int, settings: dict[str, Any]) -> None:
        """Lock the file until `close`, start it if it is new, and drop its torn or damaged lines."""
        self.path = Path(path)
        self._lock = Lock.of_file(self.path)
        header = {"format": name, "version": version, "settings": settings, "checksums": True}
        if not self.path.exists():
            write_text(self.path, json.dumps(header) + "\n")
        self._needs_checksums = bool(self._checked_header(header).get("checksums"))  # the first release wrote none
        self._drop_bad_lines()

    def __iter__(self) -> Iterator[Record]:
        for number, line in self._lines():
            record = self._parse(line)
            if record is None:
                raise RetainError(f"{self.path}, line {number}, was damaged just now. Run the command again.")
            yield record

    def append(self, records: Iterable[Record]) -> None:
        """Add records, which are on the disk when this returns. After an OSError, open the journal anew."""
        self._lock.check()
        lines = b"".join(map(_line, records))
        try:
            with self.path.open("ab") as stream:
                stream.write(lines)
                stream.flush()
                os.fsync(stream.fileno())
        except OSError as error:
            cause = f"{error.strerror} (the earlier work is saved, and the same command goes on from it)"
            raise OSError(error.errno, cause, str(self.path)) from error

    def rewrite(self, change: Callable[[Record], Record]) -> None:
        """Replace each record with `change(record)`, atomically."""
        self._replace_lines(_line(change(record)) for record in self)

    def close(self) -> None:
        self._lock.release()

    def _checked_header(self, wanted: Record) -> Record:
        """The file's header. Raises RetainError unless it has the format and the settings of the `wanted` one."""
        with self.path.open("rb") as stream:
            line = stream.readline()
        try:
            header = json.loads(line if line.endswith(b"\n") else b"")
        except (ValueError, RecursionError):
            raise RetainError(f"{self.path}, line 1, is damaged. Delete the file to start over.") from None
        check_format(header, wanted["format"], wanted["version"], self.path)
        stored = header.get("settings") or {}
        settings = json.loads(json.dumps(wanted["settings"]))
        if changed := sorted(key for key in {*stored, *settings} if stored.get(key) != settings.get(key)):
            raise RetainError(
                f"{self.path} holds earlier work with a different {', '.join(changed)}. "
                "Use the same settings to continue it, or another output path, or delete it."
            )
        return header

    def _drop_bad_lines(self) -> None:
        bad = set()
        for number, line in self._lines():
            if self._parse(line) is None:
                bad.add(number)
                if line.endswith(b"\n"):  # otherwise it is the write that a kill tore
                    logger.warning("%s, line %d, is damaged. Its work will be done again.", self.path, number)
        if bad:
            self._replace_lines(line for number, line in self._lines() if number not in bad)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with self.path.open("rb") as stream:
            stream.readline()
            yield from enumerate(stream, start=2)

    def _replace_lines(self, lines: Iterable[bytes]) -> None:
        with self.path.open("rb") as old, atomic_writer(self.path) as new:
            new.write(old.readline())
            new.writelines(lines)
            self._lock.check()  # last, since the lines may take long to make

    def _parse(self, line: bytes) -> Record | None:
        """A line's record, or None if the line is torn or damaged."""
        if checked := _CHECKED_LINE.fullmatch(line):
            return json.loads(checked[1] + b"}") if _is_intact(checked) else None
        if self._needs_checksums or not line.endswith(b"\n"):
            return None
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            return None
        return record if isinstance(record, dict) else None


def changed_lines(path: Path) -> list[int]:
    """The numbers of a finished journal's lines that do not match their checksums."""
    with path.open("rb") as stream:
        lines = enumerate(map(_CHECKED_LINE.fullmatch, stream), start=1)
        return [number for number, checked in lines if checked and not _is_intact(checked)]


def _is_intact(checked: re.Match[bytes]) -> bool:
    return zlib.crc32(checked[1]) == int(checked[2], 16)


def _line(record: Record) -> bytes:
    fields = json.dumps(record, default=str).encode().removesuffix(b"}")  # users' columns may hold dates
    return fields + b', "crc32": "%08x"}\n' % zlib.crc32(fields)
