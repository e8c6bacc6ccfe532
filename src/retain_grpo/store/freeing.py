"""Frees the tokens in a run's pool that neither a checkpoint nor the live run needs."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from retain_grpo.store import checkpoint, state_file
from retain_grpo.store.catalogue import Catalogue
from retain_grpo.store.pool import Pool
from retain_grpo.store.segment import Digest
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

_NOTED_STATES = 16


class _Written(NamedTuple):
    """A file as it was written once. Saving over it makes another."""

    path: Path
    mtime_ns: int

    @classmethod
    def of(cls, path: Path) -> "_Written":
        return cls(path, path.stat().st_mtime_ns)


def states_in(run_dir: Path) -> set[Path]:
    """Every state file of the run, also in a checkpoint that the user has renamed."""
    return set(run_dir.glob(f"*/{checkpoint.STATE_FILES}"))


class Sweeper:
    """Works out what the state files in a run's folder need, and has the run's pool free the rest.

    A sweep costs a pass over the responses of every checkpoint. The caller must hold the run's lock.
    """

    def __init__(self, run_dir: Path, pool: Pool) -> None:
        self._run_dir = run_dir
        self._pool = pool
        self._written_when_swept = 0
        self._noted: dict[_Written, list[Digest]] = {}
        self._unreadable: dict[_Written, list[Digest]] = {}  # with the most that each could need

    @property
    def unswept_bytes(self) -> int:
        """What the pool has been given since the last sweep began."""
        return self._pool.written - self._written_when_swept

    def note(self, state: Path, digests: list[Digest]) -> None:
        """Remember what a state file that was just written needs, which spares reading it at each sweep."""
        self._noted[_Written.of(state)] = digests
        if len(self._noted) > _NOTED_STATES:
            del self._noted[next(iter(self._noted))]

    def sweep(self, in_use: Iterable[Digest], spared: Path | None) -> None:
        """Free space beside a live run, which has these records `in_use`. It rewrites in step with `unswept_bytes`.

        The segments that are linked into the folder `spared` stay as they are.
        """
        written = self.unswept_bytes
        self._written_when_swept = self._pool.written
        self._tidy(in_use, written, spared)

    def sweep_all(self, spared: Path | None = None) -> None:
        """As `sweep`, once no run needs the pool, and however much must be rewritten."""
        self._tidy((), math.inf, spared)

    def _tidy(self, in_use: Iterable[Digest], written: float, spared: Path | None) -> None:
        needed = set(in_use)
        links = set()
        for state in states_in(self._run_dir):
            needed.update(self._needed_by(_Written.of(state)))
            links.add(state.parent / checkpoint.LINKS_FOLDER)
        self._pool.tidy(needed, written, links, spared)

    def _needed_by(self, state: _Written) -> list[Digest]:
        if state in self._noted:
            return self._noted[state]
        if state not in self._unreadable:
            try:
                return state_file.read_digests(state.path)
            except RetainError as error:
                self._unreadable[state] = self._most_needed_by(state.path.parent, error)
        return self._unreadable[state]

    def _most_needed_by(self, folder: Path, error: RetainError) -> list[Digest]:
        """All that a checkpoint with an unreadable state could need, since the user may yet put a whole one back."""
        links = folder / checkpoint.LINKS_FOLDER
        holder = links if links.is_dir() else self._pool.folder  # release 0.2.0 made no links
        logger.warning("%s Until you delete %s, the tokens that are now in %s are not freed.", error, folder, holder)
        return [digest for index in Catalogue([holder]).segments.values() for digest in index.places]
