"""The tokens of kept responses, in a folder that all of a run's checkpoints share.

A response is one record, named by a digest of its bytes. That name is also its checksum, and lets a record move to
another segment file without a change to any checkpoint. A segment is never changed, only written whole or deleted.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer, check_format
from retain_grpo.util.log import logger

FORMAT = "retain-grpo-tokens"
VERSION = 1
DIGEST_BYTES = 16
SEGMENT_BYTES = 8 << 20
# Both are shares of the bytes that are needed. At 2% replaced between saves they keep a save under a tenth of the
# store, and what nothing needs under a fifth of it.
_TOLERATED_WASTE = 0.05
_MOVED_AT_ONCE = 0.05
_INDEX = np.dtype([("digest", f"V{DIGEST_BYTES}"), ("size", "<u4")])
# A record is the lengths of these four arrays, with -1 for None, and then the arrays.
_ARRAYS = {"prompt_ids": "<i4", "response_ids": "<i4", "log_probs": "<f4", "loss_mask": "?"}
_LONGEST_HEADER = 4096

Digest = bytes


def digests_of(kept: KeptResponses) -> list[Digest]:
    """The name of each response's record, in the store's order. Only new responses are hashed."""
    digests = []
    for key in kept:
        entry = kept.entry(key)
        entry.digest = entry.digest or digest_of(entry.response)
        digests.append(entry.digest)
    return digests


def digest_of(response: KeptResponse) -> Digest:
    return _digest(_encode(response))


@dataclass(frozen=True)
class _Segment:
    """A header line, an index of digests and sizes, and then the records in that order."""

    path: Path
    index: NDArray[Any]
    start: int  # of the first record
    cut_short: bool  # then `index` has only the records that are left

    @classmethod
    def read(cls, path: Path) -> "_Segment":
        with path.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            try:
                header = json.loads(stream.readline(_LONGEST_HEADER))
                check_format(header, FORMAT, VERSION, path)
                raw = stream.read(min(header["records"] * _INDEX.itemsize, size))
                if _digest(raw).hex() != header["index_digest"]:
                    raise ValueError("its index does not match its checksum")
            except RetainError:
                raise
            except (ValueError, KeyError, TypeError, RecursionError):
                raise RetainError(f"{path} is damaged.") from None
            start = stream.tell()
        index = np.frombuffer(raw, _INDEX)
        present = start + index["size"].cumsum(dtype=np.int64) <= size
        return cls(path, index[present], start, not present.all())

    @property
    def sizes(self) -> dict[Digest, int]:
        return dict(self.index.tolist())

    def records(self, wanted: Collection[Digest]) -> Iterator[tuple[Digest, bytes | None]]:
        """Those of `wanted` that it lists, with None for one that is damaged."""
        offset = self.start
        with self.path.open("rb") as stream:
            for digest, size in self.index.tolist():
                if digest in wanted:
                    stream.seek(offset)
                    record = stream.read(size)
                    yield digest, record if _digest(record) == digest else None
                offset += size


class Pool:
    """Any number of processes may read. The one that calls `tidy` or `repair` must hold the run's lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damage: dict[Path, str] = {}  # what has been met so far, as a sentence for each file

    def add(self, responses: Mapping[Digest, KeptResponse]) -> int:
        """Write those that the folder lacks, and return their bytes."""
        missing = dict(responses)
        for segment in self._segments():
            for digest in segment.sizes:
                missing.pop(digest, None)
        return self.write(missing)

    def write(self, responses: Mapping[Digest, KeptResponse]) -> int:
        """As `add`, for responses that are known to be new."""
        return self._write((digest, _encode(response)) for digest, response in responses.items())

    def read(self, digests: Iterable[Digest]) -> dict[Digest, KeptResponse]:
        """The arrays of those that are here and whole."""
        wanted = set(digests)
        found = {}
        seen: set[Path] = set()
        # A live run may move a record meanwhile. It writes the new segment first, so listing again finds it.
        while wanted and (unseen := [path for path in self._paths() if path not in seen]):
            seen.update(unseen)
            for segment in self._segments(unseen):
                try:
                    for digest, record in self._whole_records(segment, wanted):
                        found[digest] = _decode(record)
                        wanted.remove(digest)
                except FileNotFoundError:
                    continue
        return found

    def tidy(self, needed: Collection[Digest], just_written: int = 0) -> None:
        """Delete the segments that hold nothing `needed`, and rewrite some of those that hold least.

        A call moves a small share of the pool, or as many bytes as were `just_written` if that is more.
        """
        for draft in self.folder.glob(".*.tmp"):  # of a writer that was killed
            draft.unlink()
        uses = _uses(self._segments(), needed)
        live = sum(use.live for use in uses)
        waste = sum(use.waste for use in uses)
        allowance = max(_MOVED_AT_ONCE * live, just_written)
        chosen = []
        moved = 0
        for use in sorted(uses, key=lambda use: use.live / max(1, use.live + use.waste)):
            worthwhile = waste > _TOLERATED_WASTE * live and (not moved or moved + use.live <= allowance)
            if use.live and not worthwhile:
                break
            chosen.append(use)
            moved += use.live
            waste -= use.waste
        wanted = set().union(*(use.digests for use in chosen))
        self._replace([use.segment for use in chosen], wanted)
        for use in chosen:
            if use.segment.path in self.damage:
                logger.warning("%s What was whole in it has been saved.", self.damage[use.segment.path])

    def repair(self) -> None:
        """Save what is whole in the damaged segments that were met, so that `add` does not rely on the rest."""
        segments = list(self._segments(list(self.damage)))
        self._replace(segments, {digest for segment in segments for digest in segment.sizes})

    def _replace(self, segments: list[_Segment], wanted: set[Digest]) -> None:
        def records() -> Iterator[tuple[Digest, bytes]]:
            for segment in segments:
                for digest, record in self._whole_records(segment, wanted):
                    wanted.remove(digest)
                    yield digest, record

        self._write(records())
        for segment in segments:
            if segment.path in self.damage:
                segment.path.replace(segment.path.with_suffix(".damaged"))
            else:
                segment.path.unlink()

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("*.tokens"))

    def _segments(self, paths: Iterable[Path] | None = None) -> Iterator[_Segment]:
        for path in self._paths() if paths is None else paths:
            try:
                segment = _Segment.read(path)
            except FileNotFoundError:
                continue
            except RetainError as error:
                self.damage[path] = str(error)
                continue
            if segment.cut_short:
                self.damage[path] = f"{path} is cut short."
            yield segment

    def _whole_records(self, segment: _Segment, wanted: Collection[Digest]) -> Iterator[tuple[Digest, bytes]]:
        for digest, record in segment.records(wanted):
            if record is None:
                self.damage[segment.path] = f"{segment.path} is damaged."
            else:
                yield digest, record

    def _write(self, records: Iterable[tuple[Digest, bytes]]) -> int:
        """Only one segment's worth is in memory at a time."""
        written = 0
        for batch in _batches(records):
            index = np.array([(digest, len(record)) for digest, record in batch], dtype=_INDEX).tobytes()
            header = {"format": FORMAT, "version": VERSION, "records": len(batch), "index_digest": _digest(index).hex()}
            with atomic_writer(self.folder / f"{uuid.uuid4().hex[:16]}.tokens") as stream:
                stream.write(json.dumps(header).encode() + b"\n" + index)
                stream.writelines(record for _, record in batch)
                written += stream.tell()
        if written:
            _sync_folder(self.folder)
        return written


@dataclass(frozen=True)
class _Use:
    """How much of a segment is needed, in bytes."""

    segment: _Segment
    digests: list[Digest]
    live: int
    waste: int


def _uses(segments: Iterable[_Segment], needed: Collection[Digest]) -> list[_Use]:
    """Of two copies of a record, which a kill can leave, the second is waste."""
    unclaimed = set(needed)
    uses = []
    for segment in segments:
        sizes = segment.sizes
        digests = [digest for digest in sizes if digest in unclaimed]
        unclaimed.difference_update(digests)
        live = sum(sizes[digest] for digest in digests)
        uses.append(_Use(segment, digests, live, sum(sizes.values()) - live))
    return uses


def _batches(records: Iterable[tuple[Digest, bytes]]) -> Iterator[list[tuple[Digest, bytes]]]:
    batch = []
    size = 0
    for digest, record in records:
        batch.append((digest, record))
        size += len(record)
        if size >= SEGMENT_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _sync_folder(folder: Path) -> None:
    """After a power cut, a segment's deletion must not have reached the disk without its successor's name."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _digest(content: bytes) -> Digest:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def _encode(response: KeptResponse) -> bytes:
    arrays = {name: getattr(response, name) for name in _ARRAYS}
    lengths = np.array([-1 if array is None else len(array) for array in arrays.values()], dtype="<i4")
    parts = (np.ascontiguousarray(array, _ARRAYS[name]) for name, array in arrays.items() if array is not None)
    return b"".join([lengths.data, *(part.data for part in parts)])


def _decode(record: bytes) -> KeptResponse:
    lengths = np.frombuffer(record, "<i4", len(_ARRAYS))
    offset = lengths.nbytes
    arrays: dict[str, Any] = {}
    for (name, dtype), length in zip(_ARRAYS.items(), lengths.tolist(), strict=True):
        if length >= 0:
            arrays[name] = np.frombuffer(record, dtype, length, offset).copy()
            offset += arrays[name].nbytes
    return KeptResponse(**arrays)
