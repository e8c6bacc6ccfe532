"""A pool: a folder of segments, which hold the tokens of kept responses.

A run has one pool, and each of its checkpoints has hard links to the segments that it needs. So a checkpoint is whole
by itself, while a save writes only the responses that changed.
"""

import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from retain_grpo.core.kept import KeptResponse
from retain_grpo.store import segment
from retain_grpo.store.segment import Digest
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import copy_file
from retain_grpo.util.log import logger

SEGMENT_BYTES = 8 << 20
# Both are shares of the bytes that are needed. At 2% replaced between saves they keep a save under a tenth of the
# store, and ten checkpoints under 1.5 times it.
_TOLERATED_WASTE = 0.05
_MOVED_AT_ONCE = 0.05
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


class Pool:
    """Reads and writes the records in one folder, by their digests.

    Any number of processes may read. The one that calls `share`, `tidy` or `repair` must hold the run's lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damage: dict[Path, str] = {}  # what has been met so far, as a sentence for each file

    def read(self, digests: Iterable[Digest]) -> dict[Digest, KeptResponse]:
        """The responses of those `digests` whose records are here and whole."""
        wanted = set(digests)
        found: dict[Digest, KeptResponse] = {}
        seen: set[Path] = set()
        # A live run may move a record meanwhile. It writes the new segment first, so listing again finds it.
        while wanted and (unseen := [path for path in self._paths() if path not in seen]):
            seen.update(unseen)
            for path in unseen:
                _, records = self._open(path, wanted)
                wanted.difference_update(records)
                found.update((digest, segment.decode(record)) for digest, record in records.items())
        return found

    def write(self, responses: Mapping[Digest, KeptResponse]) -> int:
        """Add the responses in new segments, and return the bytes written."""
        return sum(path.stat().st_size for path in self._write(responses))

    def share(self, responses: Mapping[Digest, KeptResponse], folder: Path) -> int:
        """Fill the new `folder` with links to segments that hold all the responses. Returns the bytes written.

        Those that the pool lacks are added to it. On a file system with no hard links, the folder gets copies.
        """
        missing = dict(responses)
        reused = []
        for path in self._paths():
            sizes, _ = self._open(path)
            use = _use_of(path, sizes, missing.keys())
            least = max(_LEAST_SHARE * (use.live + use.waste), _LEAST_SHARE_OF_FULL * SEGMENT_BYTES)
            if use.live >= least and path not in self.damage:
                reused.append(path)
                for digest in use.digests:
                    del missing[digest]
        added = self._write(missing)
        for path in reused + added:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, folder / path.name)
            except OSError:
                copy_file(path, folder / path.name)
        _sync_folder(folder)
        return sum(path.stat().st_size for path in added)

    def tidy(
        self, needed: Set[Digest], just_written: int = 0, sharers: Iterable[Path] = (), spared: Path | None = None
    ) -> None:
        """Delete the segments that hold nothing `needed`, and trim some of those that hold least.

        A call rewrites a small share of the pool, or as many bytes as were `just_written` if that is more. `sharers`
        are folders that `share` has filled, and `needed` must cover them. Their links follow each trimmed segment.
        The segments of one of them, `spared`, are left as they are.
        """
        for draft in self.folder.glob(".*.tmp"):  # of a writer that was killed
            draft.unlink()
        links = defaultdict(list)
        for folder in sharers:
            for link in folder.glob("*.tokens"):
                links[link.name].append(link)
        uses = self._uses(needed, links.keys())
        live = sum(use.live for use in uses)
        waste = sum(use.waste for use in uses)
        allowance = max(_MOVED_AT_ONCE * live, just_written)
        moved = 0
        for use in sorted(uses, key=lambda use: use.live / (use.live + use.waste)):
            worthwhile = waste > _TOLERATED_WASTE * live and (not moved or moved + use.live <= allowance)
            if use.live and not worthwhile:
                break
            if spared and spared / use.path.name in links[use.path.name]:
                continue
            self._trim(use.path, use.digests, links[use.path.name])
            if use.path in self.damage:
                logger.warning("%s What was whole in it has been saved.", self.damage[use.path])
            moved += use.live
            waste -= use.waste

    def repair(self) -> None:
        """Take the damaged records that were met out of their segments, so that `share` does not rely on them."""
        for path in list(self.damage):
            sizes, _ = self._open(path)
            if sizes:
                self._trim(path, sizes.keys())

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("*.tokens"))

    def _open(self, path: Path, wanted: Set[Digest] = frozenset()) -> tuple[dict[Digest, int], dict[Digest, bytes]]:
        """The size of each of a segment's records, and the whole ones among the `wanted`. Damage is noted."""
        sizes: dict[Digest, int] = {}
        records = {}
        with suppress(FileNotFoundError), path.open("rb") as stream:  # a live run may have deleted it
            try:
                sizes, cut_short = segment.read_index(stream, path)
                if cut_short:
                    self.damage[path] = f"{path} is cut short."
            except RetainError as error:
                self.damage[path] = str(error)
            offset = stream.tell()
            for digest, size in sizes.items():
                if digest in wanted:
                    stream.seek(offset)
                    record = stream.read(size)
                    if segment.digest(record) == digest:
                        records[digest] = record
                    else:
                        self.damage[path] = f"{path} is damaged."
                offset += size
        return sizes, records

    def _uses(self, needed: Set[Digest], linked_names: Set[str]) -> list[_Use]:
        """The use of each readable segment. A second copy of a record is waste, unless a checkpoint links to it."""
        unclaimed = set(needed)
        uses = []
        for path in sorted(self._paths(), key=lambda path: path.name in linked_names, reverse=True):
            sizes, _ = self._open(path)
            if sizes:
                uses.append(_use_of(path, sizes, needed if path.name in linked_names else unclaimed))
                unclaimed -= uses[-1].digests
        return uses

    def _trim(self, path: Path, wanted: Set[Digest], links: Iterable[Path] = ()) -> None:
        """Cut a segment down to its whole `wanted` records. It keeps its name, so no checkpoint ever lacks a file."""
        _, records = self._open(path, wanted)
        if path in self.damage:
            shutil.copyfile(path, path.with_suffix(".damaged"))
        if not records:
            path.unlink()
            return
        followers = [link for link in links if link.samefile(path)]
        segment.write(path, records)
        draft = path.with_name(f".{path.name}.tmp")
        for link in followers:
            os.link(path, draft)
            draft.replace(link)

    def _write(self, responses: Mapping[Digest, KeptResponse]) -> list[Path]:
        """Write new segments, with only one of them in memory at a time."""
        paths = []
        records = {}
        size = 0
        for count, (digest, response) in enumerate(responses.items(), start=1):
            records[digest] = segment.encode(response)
            size += len(records[digest])
            if size >= SEGMENT_BYTES or count == len(responses):
                paths.append(self.folder / f"{uuid.uuid4().hex[:16]}.tokens")
                segment.write(paths[-1], records)
                records = {}
                size = 0
        _sync_folder(self.folder)
        return paths


def _use_of(path: Path, sizes: Mapping[Digest, int], needed: Set[Digest]) -> _Use:
    digests = {digest for digest in sizes if digest in needed}
    live = sum(sizes[digest] for digest in digests)
    return _Use(path, digests, live, sum(sizes.values()) - live)


def _sync_folder(folder: Path) -> None:
    """Put the folder's new names on the disk, so that after a power cut no state names tokens that are not there."""
    with suppress(OSError):  # some network file systems cannot, and with no responses there is no folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
