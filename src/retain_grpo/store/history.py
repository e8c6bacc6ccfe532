"""Every visit of every prompt, as a parquet folder that `pandas.read_parquet` opens, and the slip of its anchors.

Each step adds a segment of each, which never changes afterwards, and each checkpoint records the names of all so far.
A relaunch that goes back moves the later segments to a folder under `_superseded`, which reads as a history too.
"""

import fnmatch
import hashlib
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import groupby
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
# Version 2 has no `tokens` or `cut_off`. Version 1 also has no checksums, list or slip segments, and its prompts have
# no `trained` or `protected`.
VERSION = 3
SEGMENTS = "through_step_*.parquet"
# pandas passes over names that begin with an underscore.
SLIP_SEGMENTS = "_slip_through_step_*.parquet"
PROMPTS_FILE = "_prompts.parquet"
LIST_FILE = "_segments.json"
SUPERSEDED = "_superseded"
ASIDE_PREFIX = "to_step_"  # of the folders in it
_SEGMENT_NAME = re.compile(r"(?:_slip_)?through_step_(\d+)_\w+\.parquet")
# A file's footer holds this label and the SHA-256 of all its bytes, taken while zeros stood in that place.
_CHECKSUM_LABEL = b"retain-grpo-sha256:"
_BLANK_CHECKSUM = b"0" * 64

Warn = Callable[[str], object]


def read_segments(
    folder: Path, pattern: str = SEGMENTS, warn: Warn = logger.warning, names: Collection[str] | None = None
) -> Iterator[pa.Table]:
    """The readable segments of a history's folder, in step order. `pattern` is SEGMENTS or SLIP_SEGMENTS.

    `warn` gets a sentence for what is damaged or missing, with the steps that it held. With the `names` that a
    checkpoint lists, only those are read, even if the run has gone back since and set them aside.
    """
    if names is None:
        names = segment_names(folder, warn)
    copies = copies_by_name([folder])
    problems = {}
    for name in fnmatch.filter(names, pattern):
        if name in copies:
            try:
                yield read_table(copies[name][0])
            except RetainError as error:
                problems[name] = str(error).rstrip(".")
    missing = {name for name in names if name not in copies}
    for sentence in describe_gaps(folder, pattern, names, missing, problems):
        warn(sentence)


def segment_names(folder: Path, warn: Warn) -> list[str]:
    """The segments of a history, sorted: those that it lists, and any that a kill kept off the list."""
    return sorted({*_listed_segments(folder, warn), *(path.name for path in segments_in(folder))})


def set_aside(folder: Path) -> list[Path]:
    """The histories that relaunches set aside in a run's `prompt_history` folder.

    Release 0.2.0 put the segments of all earlier launches directly in `_superseded`, which then counts as one.
    """
    aside = folder / SUPERSEDED
    return [place for place in (*sorted(aside.glob(f"{ASIDE_PREFIX}*")), aside) if segments_in(place)]


def copies_by_name(histories: Iterable[Path]) -> dict[str, list[Path]]:
    """Where each segment of these histories lies. A run's histories share the segments before they parted."""
    places = []
    for folder in histories:
        own = next((above.parent for above in (folder, folder.parent) if above.name == SUPERSEDED), folder)
        places += [folder, own, *set_aside(own)]
    copies = defaultdict(list)
    for place in dict.fromkeys(places):
        for path in segments_in(place):
            copies[path.name].append(path)
    return dict(copies)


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
    except MemoryError:  # pyarrow's is an ArrowException too, but says nothing about the file
        raise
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
        if not isinstance(names, list) or not all(_SEGMENT_NAME.fullmatch(str(name)) for name in names):
            raise RetainError(f"{path} is damaged.")
    except RetainError as error:
        warn(f"{error} So a missing segment of the history would go unnoticed.")
        return []
    return names


def segments_in(folder: Path) -> list[Path]:
    return [*folder.glob(SEGMENTS), *folder.glob(SLIP_SEGMENTS)]


def last_step(names: Iterable[str]) -> int:
    """The last step that these segments hold, from their names. It is -1 if none is a segment's name."""
    matches = map(_SEGMENT_NAME.fullmatch, names)
    return max((int(match[1]) for match in matches if match), default=-1)


def describe_gaps(
    folder: Path, pattern: str, names: Collection[str], missing: Collection[str], problems: Mapping[str, str]
) -> list[str]:
    """Warnings for the segments of one `pattern` that are lost, with their steps.

    `names` are all of the history's segments. `problems` says what is wrong with each damaged one, and the `missing`
    ones that follow each other share a warning, since a checkpoint that came without its history lacks thousands.
    """
    steps = [-1, *sorted(last_step([name]) for name in names)]
    rows = "slips" if pattern == SLIP_SEGMENTS else "visits"

    def describe(problem: str, lost: list[str]) -> str:
        first = 1 + steps[bisect_left(steps, last_step(lost[:1]), lo=1) - 1]  # after the segment before them
        last = last_step(lost)
        held = f"step {last}" if first == last else f"steps {first} to {last}"
        return f"{problem}. The history goes without its {rows} of {held}."

    warnings = []
    for are_missing, stretch in groupby(fnmatch.filter(names, pattern), key=lambda name: name in missing):
        segments = list(stretch)
        if are_missing:
            more = f", as are the next {len(segments) - 1}" if len(segments) > 1 else ""
            warnings.append(describe(f"{folder / segments[0]} is missing{more}", segments))
        else:
            warnings += [describe(problems[name], [name]) for name in segments if name in problems]
    return warnings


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
