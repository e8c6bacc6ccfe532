"""A run's `trainer.default_local_dir` as its one writer sees it: the lock, saves in step with verl's, and rotation."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponses
from retain_grpo.store import checkpoint, state_file
from retain_grpo.store.pool import Pool
from retain_grpo.store.run_tokens import RunTokens
from retain_grpo.store.segment import Digest, digests_of
from retain_grpo.store.state_file import State
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_folder, scratch_folder, write_text
from retain_grpo.util.lock import Lock
from retain_grpo.util.log import logger

HELD_BYTES = 32 << 20  # new tokens wait in memory until there are this many
# Unneeded tokens are freed as a save begins, and sooner once this share of the store has been written.
_WRITTEN_BETWEEN_TIDYING = 1 / 4
_NOTED_STATES = 16


def check_run_folder(run_dir: Path) -> list[str]:
    """Raise RetainError unless a run could be saved in `run_dir`. Returns warnings for a run that keeps responses.

    It creates nothing and needs no lock, so it may be called on the folder of a run that is training.
    """
    check_folder(run_dir)
    with scratch_folder(run_dir) as scratch:
        (scratch / "file").touch()
        try:
            os.link(scratch / "file", scratch / "link")
        except OSError:
            return [f"{run_dir} has no hard links, so each checkpoint will hold its own copy of the kept responses."]
    return []


def lock_run(run_dir: Path) -> Lock:
    """Become the one writer of a run's folder, or raise RetainError naming the process that is."""
    return Lock(run_dir / ".retain.lock", run_dir)


def prune(run_dir: Path) -> int:
    """Free the tokens that no checkpoint in a run's folder needs. Returns by how many bytes the pool shrank."""
    with lock_run(run_dir):
        pool = Pool(run_dir / checkpoint.POOL_FOLDER)
        before = sum(index.file_size for index in pool.segments.values())
        _Needs(run_dir).tidy(pool, math.inf)
        return before - sum(index.file_size for index in pool.segments.values())


class CheckpointWriter:
    """Saves a run's memory with each of verl's checkpoints, and removes it when verl removes their weights.

    Between saves it moves the tokens of `kept` to the run's pool. The caller must hold `lock_run`.
    """

    def __init__(self, run_dir: Path, kept: KeptResponses, rotates: bool, resumed: Path | None = None) -> None:
        """`rotates` says whether verl removes old weights, and `resumed` is the checkpoint that it loaded."""
        self.tokens = RunTokens.of(kept, run_dir / checkpoint.POOL_FOLDER)
        self._run_dir = run_dir
        self._kept = kept
        self._needs = _Needs(run_dir)
        self._rotates = rotates
        own = resumed is not None and resumed.parent.resolve() == run_dir.resolve()
        self._last_step = checkpoint.step_of(resumed) if resumed and own else None
        # The state files that account for all of the pool. None if it may hold tokens that no checkpoint ever needed.
        self._known_states: set[Path] | None = None
        self._written_when_tidied = 0
        self._spared: Path | None = None  # the links of our latest save, which verl's callback may still be uploading

    def write_out(self) -> None:
        """Move new tokens out of memory, if enough have gathered. Call it between any two batches."""
        if self._kept.held_bytes < HELD_BYTES:
            return
        self._known_states = None
        try:
            self.tokens.write_out()
        except OSError as error:  # such as a full disk, which the user has until the next save to clear
            logger.warning("%.0f MB of kept responses stay in memory for now: %s", self._kept.held_bytes / 2**20, error)
        if self._much_was_written():
            self._free_tokens()

    def save(self, step: int, bank: PromptMemoryBank, state: State, save_verls_part: Callable[[], None]) -> None:
        """Write our part of the checkpoint of `step`, and then have verl write its own.

        Ours is whole before verl begins, since verl's marker and its checkpoint callback both vouch for the folder.
        """
        folder = checkpoint.folder_of(self._run_dir, step)
        self._spared = None
        if self._a_state_has_gone():
            self._free_tokens()
        overwrites = (folder / checkpoint.STATE_FILE).exists()
        self._unmark(step)
        self._known_states = None  # in case this fails
        checkpoint.save(folder, bank, state, self._kept)
        self._needs.note(folder / checkpoint.STATE_FILE, digests_of(self._kept))
        self._known_states = None if overwrites else _states_in(self._run_dir)
        self._spared = folder / checkpoint.LINKS_FOLDER
        save_verls_part()
        self._last_step = step
        with _freeing_space():
            self._rotate(folder)
        if self._much_was_written() and self._a_state_has_gone():
            self._free_tokens()

    def finish(self) -> None:
        """Free the tokens that no checkpoint needs. Those of the steps since the last save are among them."""
        with _freeing_space():
            self._needs.tidy(self.tokens.pool, math.inf, spared=self._spared)

    def _unmark(self, step: int) -> None:
        """Move verl's marker off `step`, so that a restart never picks a checkpoint that is half overwritten.

        The marker names it only in a run that went back to an earlier checkpoint.
        """
        if checkpoint.marked_step(self._run_dir) != step:
            return
        marker = self._run_dir / checkpoint.MARKER_FILE
        if self._last_step is None:
            marker.unlink()
        else:
            write_text(marker, str(self._last_step))

    def _rotate(self, newest: Path) -> None:
        """Remove our state from each checkpoint whose weights verl has removed. Its bank is small, and stays."""
        # Where the workers save to disks of their own, no checkpoint has weights that we can see.
        if not self._rotates or not (newest / "actor").is_dir():
            return
        marked = checkpoint.marked_step(self._run_dir)
        for folder in checkpoint.with_state(self._run_dir):
            in_use = (folder / "actor").exists() or checkpoint.step_of(folder) == marked
            if not in_use and not checkpoint.is_packed(folder):
                checkpoint.remove_state(folder)

    def _a_state_has_gone(self) -> bool:
        return self._known_states is None or not self._known_states <= _states_in(self._run_dir)

    def _much_was_written(self) -> bool:
        return self.tokens.pool.written - self._written_when_tidied >= _WRITTEN_BETWEEN_TIDYING * self._kept.nbytes

    def _free_tokens(self) -> None:
        """Tidy the pool. It costs a pass over the responses of every checkpoint."""
        written = self.tokens.pool.written - self._written_when_tidied
        self._written_when_tidied += written
        with _freeing_space():
            self._needs.tidy(self.tokens.pool, written, digests_of(self._kept), self._spared)


def _states_in(run_dir: Path) -> set[Path]:
    """Every state file of the run, also in a checkpoint that the user has renamed."""
    return set(run_dir.glob(f"*/{checkpoint.STATE_FILES}"))


class _Needs:
    """The records that the state files in a run's folder need."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._noted: dict[tuple[Path, int], list[Digest]] = {}  # by the file and the time at which it was written

    def note(self, path: Path, digests: list[Digest]) -> None:
        """Remember what a state file that was just written holds, which spares reading it at each later save."""
        self._noted[path, path.stat().st_mtime_ns] = digests
        if len(self._noted) > _NOTED_STATES:
            del self._noted[next(iter(self._noted))]

    def tidy(self, pool: Pool, written: float, in_use: Iterable[Digest] = (), spared: Path | None = None) -> None:
        """Have the pool keep only those records, and the ones `in_use` by the live run."""
        states = _states_in(self._run_dir)
        needed = set(in_use)
        for path in states:
            needed.update(self._noted.get((path, path.stat().st_mtime_ns)) or state_file.read_digests(path))
        pool.tidy(needed, written, {path.parent / checkpoint.LINKS_FOLDER for path in states}, spared)


@contextmanager
def _freeing_space() -> Iterator[None]:
    """Turn a failure into a warning. It harms no checkpoint, so training can go on."""
    try:
        yield
    except (RetainError, OSError) as error:
        logger.warning("The space of old kept responses was not freed: %s", error)
