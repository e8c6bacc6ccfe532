"""Finds records in folders of segments, by their digests. It holds their indexes in memory, and none of the tokens."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from retain_grpo.core.kept import KeptResponse
from retain_grpo.store import segment
from retain_grpo.store.segment import Digest, Index
from retain_grpo.util.errors import RetainError


class LostTokens(RetainError):
    """A kept response was asked for, and no whole copy of its record was found."""


class Catalogue:
    """The records in some folders. Each is checked against its digest whenever it is read.

    It needs no lock. If a live run trims a segment or moves a record meanwhile, the record is sought again.
    """

    def __init__(self, folders: Sequence[Path], remedy: str = "") -> None:
        """`remedy` ends the message of a LostTokens."""
        self.folders = folders
        self.segments: dict[Path, Index] = {}  # a record that is found damaged leaves the `places` of its index
        self.damage: dict[Path, str] = {}  # what has been met so far, as a sentence for each file
        self._remedy = remedy
        self._likely_holder: dict[Digest, Path] = {}
        self._damaged_records: set[Digest] = set()
        self.refresh()

    def read(self, digest: Digest) -> KeptResponse:
        """The arrays of a response. Raises LostTokens unless its record is here and whole."""
        record = self._record(digest)
        if record is None:
            cause = " ".join(list(self.damage.values())[-3:]) or f"Its tokens are no longer in {self.folders[0]}."
            raise LostTokens(f"A kept response cannot be read. {cause} {self._remedy}".strip())
        return segment.decode(record)

    def records(self, digests: Iterable[Digest]) -> Iterator[tuple[Digest, bytes]]:
        """Those of the records that are here and whole, one at a time."""
        for digest in digests:
            if (record := self._record(digest)) is not None:
                yield digest, record

    def has_whole(self, digest: Digest) -> bool:
        """Whether the record is here and whole. For one that never was here, this reads and searches nothing."""
        return digest in self._likely_holder and self._record(digest) is not None

    def missing(self, digests: Iterable[Digest]) -> set[Digest]:
        """Those of the `digests` that no index lists. It reads nothing, so only damage that has been met counts."""
        doubtful = set(digests).difference(self._likely_holder)
        return doubtful and doubtful.difference(*(index.places for index in self.segments.values()))

    def refresh(self) -> None:
        """List the folders again, and read and check every index."""
        seen: set[Path] = set()
        paths = [*self.segments, *self._paths()]
        # A run that moves a record writes the new segment before it deletes the old, so listing again finds it.
        while unseen := [path for path in dict.fromkeys(paths) if path not in seen]:
            seen.update(unseen)
            for path in unseen:
                self.look_at(path)
            paths = [] if seen <= self.segments.keys() else self._paths()

    def look_at(self, path: Path) -> None:
        """Bring one segment's entry up to date. The file may have come, changed or gone."""
        try:
            with path.open("rb") as stream:
                self._read_index(stream, path)
        except FileNotFoundError:
            self._forget(path)

    def records_in(self, path: Path, digests: Iterable[Digest]) -> dict[Digest, bytes]:
        """Those of the records that one segment holds whole. Damage is noted."""
        records = {}
        try:
            with path.open("rb") as stream:
                for digest in digests:
                    if (record := self._checked_record(stream, path, digest)) is not None:
                        records[digest] = record
        except FileNotFoundError:
            self._forget(path)
        return records

    def _paths(self) -> list[Path]:
        return [path for folder in self.folders for path in folder.glob("*.tokens")]

    def _record(self, digest: Digest) -> bytes | None:
        for path in self._holders(digest):
            if found := self.records_in(path, [digest]):
                self._likely_holder[digest] = path
                return found[digest]
        return None

    def _holders(self, digest: Digest) -> Iterator[Path]:
        """The segments to try for a record, with the costlier ways to find them left until those before have failed."""
        if digest in self._likely_holder:
            yield self._likely_holder[digest]
        yield from [path for path, index in self.segments.items() if digest in index.places]
        if digest not in self._damaged_records:  # so it may have been moved
            self.refresh()
            yield from [path for path, index in self.segments.items() if digest in index.places]

    def _checked_record(self, stream: IO[bytes], path: Path, digest: Digest) -> bytes | None:
        while place := self.segments[path].places.get(digest):
            index = self.segments[path]
            offset, size = place
            stream.seek(offset)
            record = stream.read(size)
            if segment.digest(record) == digest:
                return record
            stream.seek(0)
            self._read_index(stream, path)
            if self.segments[path] is index:  # otherwise the file has been trimmed, and the record is elsewhere in it
                self.damage[path] = f"{path} is damaged."
                self._damaged_records.add(digest)
                del index.places[digest]
                if self._likely_holder.get(digest) == path:
                    del self._likely_holder[digest]
        return None

    def _read_index(self, stream: IO[bytes], path: Path) -> None:
        try:
            self._take_index(path, segment.read_index(stream, path))
        except RetainError as error:
            # An index that was read earlier stays, and still finds the records. Rebuilding is slow, and is tried once.
            is_new = path not in self.segments and path not in self.damage
            self.damage.setdefault(path, str(error))
            stream.seek(0)
            if is_new and (index := segment.rebuild_index(stream.read())):
                self._take_index(path, index)
                self.damage[path] = f"{path} is damaged before its records."

    def _take_index(self, path: Path, index: Index) -> None:
        if index != self.segments.get(path):
            self._forget(path)
            self.segments[path] = index
            self._likely_holder.update(dict.fromkeys(index.places, path))
            if index.cut_short:
                self.damage[path] = f"{path} is cut short."

    def _forget(self, path: Path) -> None:
        if path in self.segments:
            for digest in self.segments.pop(path).places:
                if self._likely_holder.get(digest) == path:
                    del self._likely_holder[digest]
