"""The format of a `.tokens` file, which we call a segment: a header line, an index, and then the records.

A record is the arrays of one kept response. It is named by a digest of its bytes, which is also its checksum, so a
record can move to another segment with no change to any checkpoint. Numbers are little-endian:

    header   a line of JSON, with the number of `records` and the `index_digest`
    index    for each record, the first 16 bytes of its SHA-256, and its size as uint32
    record   four lengths as int32, with -1 for an absent array, and then those arrays: prompt ids (int32), response ids
             (int32), log-probabilities (float32) and loss mask (one byte a token)

The index follows from the records, so where it or the header is damaged, a reader works it out again.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer, check_format

FORMAT = "retain-grpo-tokens"
VERSION = 1
DIGEST_BYTES = 16
_INDEX = np.dtype([("digest", f"V{DIGEST_BYTES}"), ("size", "<u4")])
# A record is the lengths of these four arrays, with -1 for None, and then the arrays.
_ARRAYS = {"prompt_ids": "<i4", "response_ids": "<i4", "log_probs": "<f4", "loss_mask": "?"}
_LENGTHS = struct.Struct(f"<{len(_ARRAYS)}i")
_ITEM_BYTES = [np.dtype(dtype).itemsize for dtype in _ARRAYS.values()]
_LONGEST_HEADER = 4096

Digest = bytes


@dataclass(frozen=True)
class Index:
    """A segment's index as it was read. Two are equal unless the file has been rewritten or cut."""

    raw: bytes
    start: int  # the offset of the first record
    file_size: int

    @cached_property
    def places(self) -> dict[Digest, tuple[int, int]]:
        """The offset and the size of each record that the file is long enough to hold, in order."""
        index = np.frombuffer(self.raw, _INDEX)
        ends = self.start + index["size"].cumsum(dtype=np.int64)
        present = ends <= self.file_size
        places = zip((ends - index["size"])[present].tolist(), index["size"][present].tolist(), strict=True)
        return dict(zip(index["digest"][present].tolist(), places, strict=True))

    @property
    def cut_short(self) -> bool:
        return self.start + int(np.frombuffer(self.raw, _INDEX)["size"].sum()) > self.file_size


def write(path: Path, records: Mapping[Digest, bytes]) -> None:
    """Write a segment, or replace it, atomically."""
    index = _index_of(records.items())
    with atomic_writer(path) as stream:
        stream.write(_header_line(len(records), digest(index)) + index)
        stream.writelines(records.values())


def read_index(stream: IO[bytes], path: Path) -> Index:
    """The index of an open segment. Raises RetainError if it or the header is damaged."""
    file_size = os.fstat(stream.fileno()).st_size
    try:
        header = json.loads(stream.readline(_LONGEST_HEADER))
        check_format(header, FORMAT, VERSION, path)
        raw = stream.read(min(header["records"] * _INDEX.itemsize, file_size))
        if digest(raw).hex() != header["index_digest"]:
            raise ValueError("its index does not match its checksum")
    except RetainError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise RetainError(f"{path} is damaged.") from None
    return Index(raw, stream.tell(), file_size)


def rebuild_index(content: bytes) -> Index | None:
    """The index of a segment, from its records alone. None if those do not follow each other to its end.

    Their number fixes where they start, so each number is tried. A record is named by its own bytes, so this can
    never pass off one response as another.
    """
    header_bytes = len(_header_line(0, bytes(DIGEST_BYTES))) - 1  # but for the digits of the number
    for number in range(1, len(content) // (_INDEX.itemsize + _LENGTHS.size) + 1):
        start = header_bytes + len(str(number)) + number * _INDEX.itemsize
        ends = list(islice(_record_ends(content, start), number))
        if len(ends) == number and ends[-1] == len(content):
            records = (content[begin:end] for begin, end in pairwise([start, *ends]))
            raw = _index_of((digest(record), record) for record in records)
            return Index(raw, start, len(content))
    return None


def encode(response: KeptResponse) -> bytes:
    """A response's record."""
    lengths = []
    parts = []
    for name, dtype in _ARRAYS.items():
        array = getattr(response, name)
        lengths.append(-1 if array is None else len(array))
        if array is not None:
            parts.append(np.ascontiguousarray(array, dtype).data)
    return b"".join([_LENGTHS.pack(*lengths), *parts])


def decode(record: bytes) -> KeptResponse:
    """The arrays of a record. Where the response came from is in the checkpoint's state."""
    offset = _LENGTHS.size
    arrays: dict[str, Any] = {}
    for (name, dtype), length in zip(_ARRAYS.items(), _LENGTHS.unpack_from(record), strict=True):
        if length >= 0:
            arrays[name] = np.frombuffer(record, dtype, length, offset).copy()
            offset += arrays[name].nbytes
    return KeptResponse(**arrays)


def digest(content: bytes) -> Digest:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def digest_of(response: KeptResponse) -> Digest:
    """The name of a response's record."""
    return digest(encode(response))


def name_held(kept: KeptResponses) -> dict[Digest, KeptResponse]:
    """The responses that the store holds in memory, by the names of their records. Their entries get those names."""
    named = {}
    for key in kept.held():
        entry = kept.entry(key)
        response = kept[key]
        entry.digest = entry.digest or digest_of(response)
        named[entry.digest] = response
    return named


def digests_of(kept: KeptResponses) -> list[Digest]:
    """The name of each response's record, in the store's order. Only new responses are hashed."""
    name_held(kept)
    return [entry.digest for entry in kept.entries() if entry.digest]


def _header_line(records: int, index_digest: Digest) -> bytes:
    header = {"format": FORMAT, "version": VERSION, "records": records, "index_digest": index_digest.hex()}
    return json.dumps(header).encode() + b"\n"


def _index_of(records: Iterable[tuple[Digest, bytes]]) -> bytes:
    return np.array([(name, len(record)) for name, record in records], dtype=_INDEX).tobytes()


def _record_ends(content: bytes, offset: int) -> Iterator[int]:
    """Where each record from `offset` on ends, for as long as what follows could be a record."""
    while offset + _LENGTHS.size <= len(content):
        prompt, response, *optional = lengths = _LENGTHS.unpack_from(content, offset)
        if prompt < 1 or response < 0 or not set(optional) <= {-1, response}:
            return
        offset += _LENGTHS.size + sum(size * max(length, 0) for size, length in zip(_ITEM_BYTES, lengths, strict=True))
        yield offset
