"""A run's `trainer.default_local_dir` as its one writer sees it: the lock, saves in step with verl's, and rotation."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponses
from retain_grpo.store import checkpoint
from retain_grpo.store.freeing import Sweeper, states_in
from retain_grpo.store.pool import SEGMENT_BYTES, Pool
from retain_grpo.store.run_tokens import RunTokens
from retain_grpo.store.segment import digests_of
from retain_grpo.store.state_file import State
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_folder, scratch_folder, write_text
from retain_grpo.util.lock import Lock
from retain_grpo.util.log import logger

HELD_BYTES = 32 << 20  # new tokens wait in memory until there are this many
# Unneeded tokens are freed as a save begins, and sooner once this share of the store has been written.
_WRITTEN_BETWEEN_SWEEPS = 1 / 4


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


def lock_run(run_dir: Path, frees_space: bool = False) -> Lock:
    """Become the one writer of a run's folder, or raise RetainError naming the process that is."""
    return Lock(run_dir / ".retain.lock", run_dir, frees_space)


def prune(run_dir: Path) -> int:
    """Free the tokens that no checkpoint in a run's folder needs, and return their bytes.

    Whole files go first, so that on a full disk they make room to rewrite those that are partly needed. Raises
    RetainError if that room is not enough.
    """
    with lock_run(run_dir, frees_space=True):
        before = _token_bytes(run_dir)
        for links in run_dir.glob(f"global_step_*/{checkpoint.LINKS_FOLDER}"):
            # A save or a rotation that was cut short leaves neither. With weights, its state may yet be put back.
            if not any(links.parent.glob(checkpoint.STATE_FILES)) and not (links.parent / "actor").exists():
                shutil.rmtree(links)
        try:
            Sweeper(run_dir, Pool(run_dir / checkpoint.POOL_FOLDER)).sweep_all()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise RetainError(
                f"Freed {max(before - _token_bytes(run_dir), 0) / 2**20:.1f} MB in {run_dir}. The other unneeded "
                f"tokens share their files with needed ones, and there is no room to rewrite one. Nothing is lost. "
                f"Clear {SEGMENT_BYTES >> 20} MB on that disk, and run `prune` again."
            ) from None
        return before - _token_bytes(run_dir)


def _token_bytes(run_dir: Path) -> int:
    """The bytes in a run's pool and its checkpoints' links. A file counts once, however many names it has."""
    sizes = {}
    for path in [*run_dir.glob(f"{checkpoint.POOL_FOLDER}/*"), *run_dir.glob(f"*/{checkpoint.LINKS_FOLDER}/*")]:
        status = path.stat()
        sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


@dataclass(frozen=True)
class _Save:
    """A checkpoint that this launch has finished, and the run's folder as our part of it left that."""

    step: int
    links: Path  # its tokens, which verl's callback may be uploading until the next save
    overwrote: bool  # whether it took the place of another launch's checkpoint
    states: set[Path]  # every state file in the run's folder
    written: int  # the pool's count of bytes


class CheckpointWriter:
    """Saves a run's memory with each of verl's checkpoints, and removes it when verl removes their weights.

    Between saves it moves the tokens of `kept` to the run's pool. The caller must hold `lock_run`.
    """

    def __init__(
        self,
        run_dir: Path,
        kept: KeptResponses,
        rotates: bool,
        resumed: Path | None = None,
        check_lock: Callable[[], None] = lambda: None,
    ) -> None:
        """`rotates` says whether verl removes old weights, and `resumed` is the checkpoint that it loaded.

        `check_lock` raises if the folder is no longer this run's to write to.
        """
        self.tokens = RunTokens.of(kept, run_dir / checkpoint.POOL_FOLDER)
        self._run_dir = run_dir
        self._kept = kept
        self._rotates = rotates
        self._resumed = resumed
        self._check_lock = check_lock
        self._sweeper = Sweeper(run_dir, self.tokens.pool)
        self._latest: _Save | None = None

    def write_out(self) -> None:
        """Move new tokens out of memory, if enough have gathered. Call it between any two batches."""
        if self._kept.held_bytes < HELD_BYTES:
            return
        self._check_lock()
        try:
            self.tokens.write_out()
        except OSError as error:  # such as a full disk, which the user has until the next save to clear
            logger.warning("%.0f MB of kept responses stay in memory for now: %s", self._kept.held_bytes / 2**20, error)
        if self._much_was_written():
            self._sweep(spared=self._latest_links())

    def save(self, step: int, bank: PromptMemoryBank, state: State, save_verls_part: Callable[[], None]) -> None:
        """Write our part of the checkpoint of `step`, and then have verl write its own.

        Ours is whole before verl begins, since verl's marker and its checkpoint callback both vouch for the folder.
        """
        self._check_lock()
        if self._may_have_waste():
            self._sweep(spared=None)
        _move_marker_off(self._run_dir, step, to=self._previous_step())
        saved = self._save_our_part(step, bank, state)
        self._check_lock()
        save_verls_part()
        self._check_lock()
        self._latest = saved
        if self._rotates:
            with _freeing_space():
                _rotate(self._run_dir, newest=step)
        if self._much_was_written() and self._may_have_waste():
            self._sweep(spared=saved.links)

    def finish(self) -> None:
        """Free the tokens that no checkpoint needs. Those of the steps since the last save are among them."""
        self._check_lock()
        with _freeing_space():
            self._sweeper.sweep_all(spared=self._latest_links())

    def _save_our_part(self, step: int, bank: PromptMemoryBank, state: State) -> _Save:
        folder = checkpoint.folder_of(self._run_dir, step)
        overwrote = (folder / checkpoint.STATE_FILE).exists()
        checkpoint.save(folder, bank, state, self._kept)
        self._sweeper.note(folder / checkpoint.STATE_FILE, digests_of(self._kept))
        links = folder / checkpoint.LINKS_FOLDER
        return _Save(step, links, overwrote, states_in(self._run_dir), self.tokens.pool.written)

    def _previous_step(self) -> int | None:
        """The step of the checkpoint in this folder that the run last saved, or else resumed from."""
        if self._latest is not None:
            return self._latest.step
        if self._resumed is not None and self._resumed.parent.resolve() == self._run_dir.resolve():
            return checkpoint.step_of(self._resumed)
        return None

    def _latest_links(self) -> Path | None:
        return None if self._latest is None else self._latest.links

    def _may_have_waste(self) -> bool:
        """False while the pool is as the latest save left it, and no state file has gone. That spares a sweep."""
        latest = self._latest
        if latest is None or latest.overwrote:
            return True
        return self.tokens.pool.written > latest.written or not latest.states <= states_in(self._run_dir)

    def _much_was_written(self) -> bool:
        return self._sweeper.unswept_bytes >= _WRITTEN_BETWEEN_SWEEPS * self._kept.nbytes

    def _sweep(self, spared: Path | None) -> None:
        with _freeing_space():
            self._sweeper.sweep(digests_of(self._kept), spared)


def _move_marker_off(run_dir: Path, step: int, to: int | None) -> None:
    """Move verl's marker off `step`, so that a restart never picks a checkpoint that is half overwritten.

    The marker names it only in a run that went back to an earlier checkpoint.
    """
    if checkpoint.marked_step(run_dir) != step:
        return
    marker = run_dir / checkpoint.MARKER_FILE
    if to is None:
        marker.unlink()
    else:
        write_text(marker, str(to))


def _rotate(run_dir: Path, newest: int) -> None:
    """Remove our state from each checkpoint whose weights verl has removed. Its bank is small, and stays."""
    # Where the workers save to disks of their own, no checkpoint has weights that we can see.
    if not (checkpoint.folder_of(run_dir, newest) / "actor").is_dir():
        return
    marked = checkpoint.marked_step(run_dir)
    for folder in checkpoint.with_state(run_dir):
        in_use = (folder / "actor").exists() or checkpoint.step_of(folder) == marked
        if not in_use and not checkpoint.is_packed(folder):
            checkpoint.remove_state(folder)


@contextmanager
def _freeing_space() -> Iterator[None]:
    """Turn a failure into a warning. It harms no checkpoint, so training can go on."""
    try:
        yield
    except (RetainError, OSError) as error:
        logger.warning("The space of old kept responses was not freed: %s", error)
