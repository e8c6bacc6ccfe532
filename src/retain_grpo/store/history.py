"""Every visit of every prompt, as a parquet folder that `pandas.read_parquet` opens, and the slip of its anchors.

A step only appends to a buffer. Each checkpoint writes one more segment of each, and records the names of all so far.
"""

import hashlib
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.core.bank import PromptMemoryBank, is_mastered
from retain_grpo.core.groups import Groups
from retain_grpo.data.keys import PromptIdentity, source_of
from retain_grpo.store.checkpoint import latest_history_segments
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer, check_format, copy_file, read_json, write_json
from retain_grpo.util.log import logger
from retain_grpo.util.types import Floats, Ints, PromptKey

FOLDER = "prompt_history"
FORMAT = "retain-grpo-history"
VERSION = 2  # version 1 has no checksums, list or slip segments, and its prompts have no `trained` or `protected`
SEGMENTS = "through_step_*.parquet"
# pandas passes over names that begin with an underscore.
SLIP_SEGMENTS = "_slip_through_step_*.parquet"
PROMPTS_FILE = "_prompts.parquet"
_LIST_FILE = "_segments.json"
_SUPERSEDED = "_superseded"
_DAMAGED = "_damaged"
# A file's footer holds this label and the SHA-256 of all its bytes, taken while zeros stood in that place.
_CHECKSUM_LABEL = b"retain-grpo-sha256:"
_BLANK_CHECKSUM = b"0" * 64


@dataclass(frozen=True)
class PromptList:
    """The prompts of a run's files, and what it does with each. An earlier stage's may be protected too."""

    prompts: Mapping[str, PromptIdentity]
    trained: Collection[PromptKey]
    protected: Collection[PromptKey] = ()


class History:
    def __init__(self, run_dir: Path) -> None:
        self.segments: list[str] = []
        self._folder = run_dir / FOLDER
        self._buffers: dict[str, list[pa.Table]] = {SEGMENTS: [], SLIP_SEGMENTS: []}

    def record(self, step: int, groups: Groups, rollout_n: int, review_intervals: Ints) -> None:
        """One row for each prompt that the step visited."""
        counts = {"successes": groups.successes, "count": groups.count, "group_mean": groups.group_mean}
        self._add_visits(step, groups.keys, counts, groups.after.mean, rollout_n, review_intervals)

    def record_start(self, step: int, bank: PromptMemoryBank, keys: Iterable[PromptKey]) -> None:
        """The entries of a starting bank, as visits of no rollouts."""
        if known := [key for key in keys if key in bank]:
            means = bank.entries(known).mean
            none = np.zeros(len(known), dtype=np.int64)
            counts = {"successes": none, "count": none, "group_mean": means}
            self._add_visits(step, known, counts, means, bank.settings.rollout_n, none)

    def record_slip(self, step: int, slips: Mapping[PromptKey, float]) -> None:
        """One row for each response that the step drew as an anchor."""
        if slips:
            columns = {"step": np.full(len(slips), step), "key": list(slips), "slip": list(slips.values())}
            self._buffers[SLIP_SEGMENTS].append(pa.table(columns))

    def flush(self, step: int) -> None:
        for pattern, buffer in self._buffers.items():
            if buffer:
                name = pattern.replace("*", f"{step:09}_{uuid.uuid4().hex[:8]}")
                _write(self._folder / name, pa.concat_tables(buffer))
                self.segments.append(name)
                buffer.clear()
                self._write_list()

    def begin(
        self, prompts: PromptList, segments: list[str], earlier_run: Path | None = None, continues: bool = False
    ) -> None:
        """Make the folder hold just `segments`. Others are set aside, in case their checkpoint is resumed later.

        `earlier_run` is the folder that the memory came from. With `continues`, this history is that run's, resumed.
        """
        origin = self._folder if earlier_run is None else earlier_run / FOLDER
        earlier = _earlier_prompts(origin / PROMPTS_FILE) if earlier_run else []
        self.segments = list(segments)
        self._write_list()
        self._keep_only(segments, origin)

        rows = {row["key"]: row for row in earlier if continues or row["key"] in prompts.protected}
        for row in rows.values():
            row["trained"] &= continues
        for key in prompts.protected:
            rows.setdefault(key, {"key": key, "data_source": source_of(str(key)), "text": "", "trained": False})
        for key, prompt in prompts.prompts.items():
            trained = key in prompts.trained or (key in rows and rows[key]["trained"])
            rows[key] = {"key": key, "data_source": prompt.data_source, "text": prompt.preview, "trained": trained}
        table = pa.Table.from_pylist([row | {"protected": key in prompts.protected} for key, row in rows.items()])
        _write(self._folder / PROMPTS_FILE, table)

    def _keep_only(self, segments: list[str], origin: Path) -> None:
        aside = self._folder / _SUPERSEDED
        for path in [*self._folder.glob(SEGMENTS), *self._folder.glob(SLIP_SEGMENTS)]:
            if path.name not in segments:
                aside.mkdir(exist_ok=True)
                path.replace(aside / path.name)
        for name in segments:
            places = dict.fromkeys(folder / name for folder in (self._folder, aside, origin, origin / _SUPERSEDED))
            copies = [path for path in places if path.exists()]
            whole = next(filter(_is_whole, copies), None)
            own = self._folder / name
            if whole is None:
                problem = f"{copies[0]} is damaged" if copies else f"{origin / name} is missing"
                logger.warning("%s The bank is not affected.", _describe_gap(problem, name, segments))
                if own.exists():  # where pandas would read it without a word
                    (self._folder / _DAMAGED).mkdir(exist_ok=True)
                    own.replace(self._folder / _DAMAGED / name)
            elif whole != own:
                copy_file(whole, own)

    def _write_list(self) -> None:
        """So that a reader of this folder alone notices a missing segment."""
        write_json(self._folder / _LIST_FILE, {"format": FORMAT, "version": VERSION, "segments": self.segments})

    def _add_visits(
        self,
        step: int,
        keys: list[PromptKey],
        counts: Mapping[str, object],
        means: Floats,
        rollout_n: int,
        review_intervals: Ints,
    ) -> None:
        columns = {
            "step": np.full(len(keys), step, dtype=np.int64),
            "key": pa.array(keys, pa.string()),
            **counts,
            "mu": means,
            "mastered": is_mastered(means, rollout_n),
            "review_interval": review_intervals,
        }
        self._buffers[SEGMENTS].append(pa.table(columns))


def read_segments(
    folder: Path, pattern: str = SEGMENTS, warn: Callable[[str], object] = logger.warning
) -> Iterator[pa.Table]:
    """The readable segments of a `prompt_history` folder, in step order. `pattern` is SEGMENTS or SLIP_SEGMENTS.

    `warn` gets one sentence for each that is damaged or missing, with the steps that it held.
    """
    present = [path.name for kind in (SEGMENTS, SLIP_SEGMENTS) for path in folder.glob(kind)]
    names = sorted({*present, *_listed_segments(folder, warn)})
    return read_named_segments(folder, names, pattern, warn)


def read_named_segments(
    folder: Path, names: Collection[str], pattern: str = SEGMENTS, warn: Callable[[str], object] = logger.warning
) -> Iterator[pa.Table]:
    """As `read_segments`, for those that a checkpoint names. The run may have gone back since, and set them aside."""
    for name in names:
        if fnmatch(name, pattern):
            aside = folder / _SUPERSEDED / name
            try:
                yield read_table(aside if aside.exists() and not (folder / name).exists() else folder / name)
            except RetainError as error:
                warn(_describe_gap(str(error).rstrip("."), name, names))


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
    """`key`, `data_source`, `text`, `trained` and `protected`."""
    table = read_table(path)
    if "trained" not in table.column_names:
        table = table.append_column("trained", pa.repeat(True, len(table)))
        table = table.append_column("protected", pa.repeat(False, len(table)))
    return table


def _earlier_prompts(path: Path) -> list[dict[str, Any]]:
    try:
        return read_prompts(path).to_pylist()
    except RetainError as error:
        logger.warning("%s Prompts that are not in this run's files will have no text in the report.", error)
        return []


def _listed_segments(folder: Path, warn: Callable[[str], object]) -> list[str]:
    """The segments that the folder should hold. In version 1, only the checkpoints name them."""
    path = folder / _LIST_FILE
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


def _is_whole(path: Path) -> bool:
    try:
        read_table(path)
    except RetainError:
        return False
    return True


def _last_step(name: str) -> int:
    """From a segment's name; -1 for any other name."""
    found = re.fullmatch(r"(?:_slip_)?through_step_(\d+)_\w+\.parquet", name)
    return int(found[1]) if found else -1


def _describe_gap(problem: str, name: str, segments: Iterable[str]) -> str:
    """A segment holds the steps since the one before it."""
    last = _last_step(name)
    first = 1 + max((step for step in map(_last_step, segments) if step < last), default=-1)
    steps = f"step {last}" if first == last else f"steps {first} to {last}"
    rows = "slips" if fnmatch(name, SLIP_SEGMENTS) else "visits"
    return f"{problem}. The history goes without its {rows} of {steps}."


def _with_checksum(content: bytes) -> bytes:
    start = content.rindex(_CHECKSUM_LABEL) + len(_CHECKSUM_LABEL)
    before = content[:start]
    after = content[start + len(_BLANK_CHECKSUM) :]
    return before + hashlib.sha256(before + _BLANK_CHECKSUM + after).hexdigest().encode() + after


def _write(path: Path, table: pa.Table) -> None:
    metadata = {"format": FORMAT, "version": str(VERSION), "checksum": _CHECKSUM_LABEL + _BLANK_CHECKSUM}
    buffer = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), buffer)
    with atomic_writer(path) as stream:
        stream.write(_with_checksum(buffer.getvalue().to_pybytes()))
