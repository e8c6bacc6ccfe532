"""Every visit of every prompt, as a parquet folder that `pandas.read_parquet` opens, and the slip of its anchors.

A step only appends to a buffer. Each checkpoint writes one more segment of each, and records the names of all so far.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.store.checkpoint import latest_history_segments
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer, check_format, read_json
from retain_grpo.util.log import logger

FOLDER = "prompt_history"
FORMAT = "retain-grpo-history"
VERSION = 2  # version 1 has no checksums, list or slip segments, and its prompts have no `trained` or `protected`
SEGMENTS = "through_step_*.parquet"
# pandas passes over names that begin with an underscore.
SLIP_SEGMENTS = "_slip_through_step_*.parquet"
PROMPTS_FILE = "_prompts.parquet"
LIST_FILE = "_segments.json"
SUPERSEDED = "_superseded"
# A file's footer holds this label and the SHA-256 of all its bytes, taken while zeros stood in that place.
_CHECKSUM_LABEL = b"retain-grpo-sha256:"
_BLANK_CHECKSUM = b"0" * 64

Warn = Callable[[str], object]


def read_segments(
    folder: Path, pattern: str = SEGMENTS, warn: Warn = logger.warning, names: Collection[str] | None = None
) -> Iterator[pa.Table]:
    """The readable segments of a `prompt_history` folder, in step order. `pattern` is SEGMENTS or SLIP_SEGMENTS.

    `warn` gets one sentence for each that is damaged or missing, with the steps that it held. With the `names` that a
    checkpoint lists, only those are read, even if the run has gone back since and set them aside.
    """
    if names is None:
        names = sorted({*_listed_segments(folder, warn), *(path.name for path in segments_in(folder))})
    for name in names:
        if not fnmatch(name, pattern):
            continue
        aside = folder / SUPERSEDED / name
        try:
            yield read_table(aside if aside.exists() and not (folder / name).exists() else folder / name)
        except RetainError as error:
            warn(describe_gap(str(error).rstrip("."), name, names))


def read_table(path: Path) -> pa.Table:
    """One of the folder's files, of any version that this release knows. Raises RetainError if it is damaged."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise RetainError(f"{path} is missing.") from None
    except OSError as error:
        raise RetainError(f"Cannot read {path}: {error.strerror}.") from None
    has_checksum = _CHECKSUM_LABEL in content
    if has_checksum and content != _with_checksum(content):
        raise RetainError(f"{path} is damaged: its checksum does not match.")
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read()
        table.validate(full=True)
        metadata = {name.decode(): value.decode() for name, value in (table.schema.metadata or {}).items()}
        header = {"format": metadata.get("format"), "version": int(metadata.get("version", 0))}
    except (OSError, ValueError, pa.ArrowException) as error:
        raise RetainError(f"{path} is damaged: {error}") from None
    check_format(header, FORMAT, VERSION, path)
    if header["version"] != 1 and not has_checksum:
        raise RetainError(f"{path} is damaged: it has lost its checksum.")
    return table


def read_prompts(path: Path) -> pa.Table:
    """The table of a history's prompts, with `key`, `data_source`, `text`, `trained` and `protected`."""
    table = read_table(path)
    if "trained" not in table.column_names:
        table = table.append_column("trained", pa.repeat(True, len(table)))
        table = table.append_column("protected", pa.repeat(False, len(table)))
    return table


def prompt_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of `read_prompts`, or a warning and no rows if the file cannot be read."""
    try:
        return read_prompts(path).to_pylist()
    except RetainError as error:
        logger.warning("%s The texts of its prompts are left out.", error)
        return []


def _listed_segments(folder: Path, warn: Warn) -> list[str]:
    """The segments that the folder should hold. In version 1, only the checkpoints name them."""
    path = folder / LIST_FILE
    try:
        if not path.exists():
            return latest_history_segments(folder.parent)
        document = read_json(path)
        check_format(document, FORMAT, VERSION, path)
        names = document.get("segments")
        if not isinstance(names, list) or not all(isinstance(name, str) and _last_step(name) >= 0 for name in names):
            raise RetainError(f"{path} is damaged.")
    except RetainError as error:
        warn(f"{error} So a missing segment of the history would go unnoticed.")
        return []
    return names


def segments_in(folder: Path) -> list[Path]:
    return [*folder.glob(SEGMENTS), *folder.glob(SLIP_SEGMENTS)]


def _last_step(name: str) -> int:
    """The last step that a segment holds, from its name; -1 for any other name."""
    found = re.fullmatch(r"(?:_slip_)?through_step_(\d+)_\w+\.parquet", name)
    return int(found[1]) if found else -1


def describe_gap(problem: str, name: str, segments: Iterable[str]) -> str:
    """The warning that the segment `name` is lost, with its steps: those since the segment before it."""
    last = _last_step(name)
    first = 1 + max((step for step in map(_last_step, segments) if step < last), default=-1)
    steps = f"step {last}" if first == last else f"steps {first} to {last}"
    rows = "slips" if fnmatch(name, SLIP_SEGMENTS) else "visits"
    return f"{problem}. The history goes without its {rows} of {steps}."


def _with_checksum(content: bytes) -> bytes:
    """A parquet file's bytes, with the right checksum after the label in its footer."""
    start = content.rindex(_CHECKSUM_LABEL) + len(_CHECKSUM_LABEL)
    before = content[:start]
    after = content[start + len(_BLANK_CHECKSUM) :]
    return before + hashlib.sha256(before + _BLANK_CHECKSUM + after).hexdigest().encode() + after


def write_table(path: Path, table: pa.Table) -> None:
    metadata = {"format": FORMAT, "version": str(VERSION), "checksum": _CHECKSUM_LABEL + _BLANK_CHECKSUM}
    buffer = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), buffer)
    with atomic_writer(path) as stream:
        stream.write(_with_checksum(buffer.getvalue().to_pybytes()))
