"""A pool: a folder of segments, which hold the tokens of kept responses.

A run has one pool, and each of its checkpoints has hard links to the segments that it needs. So a checkpoint is whole
by itself, while a save writes only the responses that changed.
"""

import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from retain_grpo.core.kept import KeptResponse
from retain_grpo.store import segment
from retain_grpo.store.catalogue import Catalogue
from retain_grpo.store.segment import Digest
from retain_grpo.util.files import copy_file
from retain_grpo.util.log import logger

SEGMENT_BYTES = 8 << 20
# The first is a share of the bytes that are needed, and the second a multiple of those that were just written. At 2%
# replaced between saves they keep a save under a tenth of the store, and ten checkpoints under 1.5 times it.
_TOLERATED_WASTE = 0.05
_MOVED_PER_WRITTEN = 2.5
# A checkpoint links to a segment only if it needs this share of it, and this share of a full one. The first keeps a
# copy of the checkpoint under three times the store, and the second bounds the number of its files.
_LEAST_SHARE = 1 / 3
_LEAST_SHARE_OF_FULL = 1 / 32


@dataclass(frozen=True)
class _Use:
    """How much of a segment is needed."""

    path: Path
    digests: Set[Digest]
    live: int  # the bytes of those records
    waste: int  # the bytes of the others


class Pool(Catalogue):
    """One folder of segments, as its one writer sees it. That writer must hold the run's lock."""

    def __init__(self, folder: Path) -> None:
        super().__init__([folder])
        self.folder = folder
        self.written = 0  # the bytes of the segments that have been added

    def write(self, records: Iterable[tuple[Digest, bytes]]) -> list[Path]:
        """Add the records in new segments, with only one of those in memory at a time. Returns their paths."""
        paths = []
        for part in _in_segments(records):
            paths.append(self._new_path())
            segment.write(paths[-1], part)
            self.look_at(paths[-1])
            self.written += self.segments[paths[-1]].file_size
        _sync_folder(self.folder)
        return paths

    def add(self, responses: Mapping[Digest, KeptResponse]) -> None:
        """Write those of the responses that are not here already, and whole."""
        absent = [digest for digest in responses if not self.has_whole(digest)]
        self.write((digest, segment.encode(responses[digest])) for digest in absent)

    def link_in(self, source: Catalogue, digests: Set[Digest]) -> None:
        """Take in the segments of `source` that hold any of the `digests`, where a hard link can do it."""
        wanted = set(digests)
        for path, index in source.segments.items():
            if wanted.isdisjoint(index.places):
                continue
            link = self._new_path() if (self.folder / path.name).exists() else self.folder / path.name
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                os.link(path, link)
                self.look_at(link)
                wanted.difference_update(index.places)

    def gather(self, digests: Sequence[Digest], new: Mapping[Digest, KeptResponse]) -> list[Path] | None:
        """The segments for a checkpoint that needs these records. None if one is missing, or a `repair` is due.

        The `new` responses are written, along with those that lie among too many others to be worth a link.
        """
        unwritten = {digest for digest in new if not self.has_whole(digest)}
        unplaced = set(digests)
        unplaced -= unwritten
        reused = []
        for path in self.segments:
            use = self._use_of(path, unplaced)
            if use.live >= max(_LEAST_SHARE * (use.live + use.waste), _LEAST_SHARE_OF_FULL * SEGMENT_BYTES):
                reused.append(path)
                unplaced -= use.digests
        if self.missing(unplaced) or self._repairable():
            return None
        moved = self.records(dict.fromkeys(filter(unplaced.__contains__, digests)) if unplaced else ())
        fresh = ((digest, segment.encode(new[digest])) for digest in new if digest in unwritten)
        added = self.write(chain(moved, fresh))
        return None if self.missing(unplaced) or self._repairable() else reused + added

    def tidy(
        self, needed: Set[Digest], just_written: float, sharers: Iterable[Path] = (), spared: Path | None = None
    ) -> None:
        """Delete the segments that hold nothing `needed`, and trim some of those that hold least.

        What a call rewrites follows the bytes that were `just_written`, and not the size of the pool. `sharers` are
        folders that `link_out` has filled, and `needed` must cover them. Their links follow each trimmed segment. The
        segments of one of them, `spared`, are left as they are.
        """
        for draft in self.folder.glob(".*.tmp"):  # of a writer that was killed
            draft.unlink()
        self.refresh()
        sharers_of = defaultdict(list)
        for folder in filter(Path.is_dir, sharers):
            for name in os.listdir(folder):
                sharers_of[name].append(folder)
        uses = self._uses(needed, sharers_of.keys())
        live = sum(use.live for use in uses)
        waste = sum(use.waste for use in uses)
        moved = 0
        for use in sorted(uses, key=lambda use: use.live / (use.live + use.waste)):
            affordable = not moved or moved + use.live <= _MOVED_PER_WRITTEN * just_written
            if use.live and not (waste > _TOLERATED_WASTE * live and affordable):
                break
            if spared not in sharers_of[use.path.name]:
                self._trim(use.path, use.digests, [folder / use.path.name for folder in sharers_of[use.path.name]])
                moved += use.live
                waste -= use.waste

    def repair(self) -> None:
        """Rewrite the segments in which damage was met, with what is whole in them."""
        for path in self._repairable():
            self._trim(path, set(self.segments[path].places))

    def _repairable(self) -> set[Path]:
        """The damaged segments whose index is known."""
        return self.damage.keys() & self.segments.keys()

    def _new_path(self) -> Path:
        return self.folder / f"{uuid.uuid4().hex[:16]}.tokens"

    def _use_of(self, path: Path, needed: Set[Digest]) -> _Use:
        index = self.segments[path]
        places = index.places
        digests = places.keys() & needed
        live = sum(places[digest][1] for digest in digests)
        return _Use(path, digests, live, index.file_size - index.start - live)

    def _uses(self, needed: Set[Digest], linked_names: Set[str]) -> list[_Use]:
        """The use of each readable segment. A second copy of a record is waste, unless a checkpoint links to it."""
        claimed: set[Digest] = set()
        uses = []
        for path in sorted(self.segments, key=lambda path: path.name not in linked_names):
            places = self.segments[path].places
            if path.name in linked_names:
                use = self._use_of(path, needed)
            else:
                use = self._use_of(path, (places.keys() & needed) - claimed)
            claimed |= use.digests
            if places:
                uses.append(use)
        return uses

    def _trim(self, path: Path, wanted: Set[Digest], links: Iterable[Path] = ()) -> None:
        """Cut a segment down to its whole `wanted` records. It keeps its name, so no checkpoint ever lacks a file."""
        records = self.records_in(path, [digest for digest in self.segments[path].places if digest in wanted])
        if wanted and path in self.damage:  # otherwise it just goes, which needs no room
            copy_file(path, path.with_suffix(".damaged"))
            logger.warning("%s What was whole in it has been saved.", self.damage.pop(path))
            links = ()  # a checkpoint with a damaged record resumes, and one with a missing record does not
        if records:
            followers = [link for link in links if link.samefile(path)]
            segment.write(path, records)
            draft = path.with_name(f".{path.name}.tmp")
            for link in followers:
                os.link(path, draft)
                draft.replace(link)
        else:
            path.unlink()
        self.look_at(path)


def link_out(paths: Sequence[Path], folder: Path) -> None:
    """Fill the new `folder` with hard links to these segments, or on a file system that has none, with copies."""
    if paths:
        folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        try:
            os.link(path, folder / path.name)
        except OSError:
            copy_file(path, folder / path.name)
    _sync_folder(folder)


def _in_segments(records: Iterable[tuple[Digest, bytes]]) -> Iterator[dict[Digest, bytes]]:
    part = {}
    size = 0
    for digest, record in records:
        part[digest] = record
        size += len(record)
        if size >= SEGMENT_BYTES:
            yield part
            part = {}
            size = 0
    if part:
        yield part


def _sync_folder(folder: Path) -> None:
    """Put the folder's new names on the disk, so that after a power cut no state names tokens that are not there."""
    with suppress(OSError):  # some network file systems cannot, and with no responses there is no folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
