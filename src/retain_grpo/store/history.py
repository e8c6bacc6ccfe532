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

Warn = Callable[[str], object]


@dataclass(frozen=True)
class PromptList:
    """The prompts of a run's files, and what it does with each. An earlier stage's may be protected too."""

    prompts: Mapping[str, PromptIdentity]
    trained: Collection[PromptKey]
    protected: Collection[PromptKey] = ()


class History:
    """Writes a run's `prompt_history` folder.

    Call `begin` once, the `record` methods at each step, and `flush` before each checkpoint, which stores `segments`.
    """

    def __init__(self, run_dir: Path) -> None:
        self.segments: list[str] = []
        self._folder = run_dir / FOLDER
        self._buffers: dict[str, list[pa.Table]] = {SEGMENTS: [], SLIP_SEGMENTS: []}

    def record(self, step: int, groups: Groups, rollout_n: int, review_intervals: Ints) -> None:
        """Add a row for each prompt that the step visited. `review_intervals` is (prompts,), as `groups.keys` is."""
        counts = {"successes": groups.successes, "count": groups.count, "group_mean": groups.group_mean}
        self._add_visits(step, groups.keys, counts, groups.after.mean, rollout_n, review_intervals)

    def record_start(self, step: int, bank: PromptMemoryBank, keys: Iterable[PromptKey]) -> None:
        """Add the starting bank's entries for `keys`, as visits of no rollouts."""
        if known := [key for key in keys if key in bank]:
            means = bank.entries(known).mean
            none = np.zeros(len(known), dtype=np.int64)
            counts = {"successes": none, "count": none, "group_mean": means}
            self._add_visits(step, known, counts, means, bank.settings.rollout_n, none)

    def record_slip(self, step: int, slips: Mapping[PromptKey, float]) -> None:
        """Add a row for each response that the step drew as an anchor."""
        if slips:
            columns = {"step": np.full(len(slips), step), "key": list(slips), "slip": list(slips.values())}
            self._buffers[SLIP_SEGMENTS].append(pa.table(columns))

    def flush(self, step: int) -> None:
        """Write the rows since the last flush as new segments."""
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
        """Start the history from the `segments` that a checkpoint lists, and write the table of its prompts.

        `earlier_run` is the folder that the memory came from. With `continues`, this history is that run's, resumed.
        """
        origin = self._folder if earlier_run is None else earlier_run / FOLDER
        earlier = prompt_rows(origin / PROMPTS_FILE) if earlier_run else []
        self.segments = list(segments)
        self._write_list()
        self._keep_only(segments, origin)
        _write(self._folder / PROMPTS_FILE, _prompt_table(prompts, earlier, continues))

    def _keep_only(self, segments: list[str], origin: Path) -> None:
        """Make the folder hold just `segments`, fetching whole copies from `origin` where it must.

        Others are set aside, in case their checkpoint is resumed later.
        """
        aside = self._folder / _SUPERSEDED
        for path in _segments_in(self._folder):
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
        """List the segments, so that a reader of this folder alone notices a missing one."""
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
    folder: Path, pattern: str = SEGMENTS, warn: Warn = logger.warning, names: Collection[str] | None = None
) -> Iterator[pa.Table]:
    """The readable segments of a `prompt_history` folder, in step order. `pattern` is SEGMENTS or SLIP_SEGMENTS.

    `warn` gets one sentence for each that is damaged or missing, with the steps that it held. With the `names` that a
    checkpoint lists, only those are read, even if the run has gone back since and set them aside.
    """
    if names is None:
        names = sorted({*_listed_segments(folder, warn), *(path.name for path in _segments_in(folder))})
    for name in names:
        if not fnmatch(name, pattern):
            continue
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


def _prompt_table(prompts: PromptList, earlier: list[dict[str, Any]], continues: bool) -> pa.Table:
    """A row for each of a run's prompts. Of the `earlier` rows, a new stage takes over only the protected prompts'."""
    texts = {row["key"]: row["text"] for row in earlier if continues or row["key"] in prompts.protected}
    sources = {row["key"]: row["data_source"] for row in earlier}
    trained_before = {row["key"] for row in earlier if continues and row["trained"]}
    rows = []
    for key in dict.fromkeys([*texts, *prompts.protected, *prompts.prompts]):
        prompt = prompts.prompts.get(str(key))
        rows.append(
            {
                "key": key,
                "data_source": prompt.data_source if prompt else sources.get(key, source_of(str(key))),
                "text": prompt.preview if prompt else texts.get(key, ""),
                "trained": key in prompts.trained or key in trained_before,
                "protected": key in prompts.protected,
            }
        )
    return pa.Table.from_pylist(rows)


def _listed_segments(folder: Path, warn: Warn) -> list[str]:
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


def _segments_in(folder: Path) -> list[Path]:
    return [*folder.glob(SEGMENTS), *folder.glob(SLIP_SEGMENTS)]


def _is_whole(path: Path) -> bool:
    try:
        read_table(path)
    except RetainError:
        return False
    return True


def _last_step(name: str) -> int:
    """The last step that a segment holds, from its name; -1 for any other name."""
    found = re.fullmatch(r"(?:_slip_)?through_step_(\d+)_\w+\.parquet", name)
    return int(found[1]) if found else -1


def _describe_gap(problem: str, name: str, segments: Iterable[str]) -> str:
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


def _write(path: Path, table: pa.Table) -> None:
    metadata = {"format": FORMAT, "version": str(VERSION), "checksum": _CHECKSUM_LABEL + _BLANK_CHECKSUM}
    buffer = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata(metadata), buffer)
    with atomic_writer(path) as stream:
        stream.write(_with_checksum(buffer.getvalue().to_pybytes()))
