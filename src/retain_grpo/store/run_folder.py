"""A run's `trainer.default_local_dir` as its one writer sees it: the lock, saves in step with verl's, and rotation."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponses
from retain_grpo.store import checkpoint, state_file
from retain_grpo.store.pool import Pool
from retain_grpo.store.segment import Digest
from retain_grpo.store.state_file import State
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_folder, scratch_folder, write_text
from retain_grpo.util.lock import Lock
from retain_grpo.util.log import logger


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


class CheckpointWriter:
    """Saves a run's memory with each of verl's checkpoints, and removes it when verl removes their weights.

    The caller must hold `lock_run`.
    """

    def __init__(self, run_dir: Path, rotates: bool, resumed: Path | None = None) -> None:
        """`rotates` says whether verl removes old weights, and `resumed` is the checkpoint that it loaded."""
        self._run_dir = run_dir
        self._rotates = rotates
        own = resumed is not None and resumed.parent.resolve() == run_dir.resolve()
        self._last_step = checkpoint.step_of(resumed) if resumed and own else None
        self._known_states: set[Path] | None = None  # those that the pool may hold tokens for; None if unknown
        self._written = 0  # the bytes of tokens that the last save added

    def save(
        self, step: int, bank: PromptMemoryBank, state: State, kept: KeptResponses, save_verls_part: Callable[[], None]
    ) -> None:
        """Write our part of the checkpoint of `step`, and then have verl write its own.

        Ours is whole before verl begins, since verl's marker and its checkpoint callback both vouch for the folder.
        """
        folder = checkpoint.folder_of(self._run_dir, step)
        with _freeing_space():
            self._free_tokens()
        overwrites = (folder / checkpoint.STATE_FILE).exists()
        self._unmark(step)
        self._written = checkpoint.save(folder, bank, state, kept)
        self._known_states = None if overwrites else self._states()
        save_verls_part()
        self._last_step = step
        with _freeing_space():
            self._rotate(folder)
            self._free_tokens(spared=folder / checkpoint.LINKS_FOLDER)  # verl's callback may still be uploading it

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

    def _free_tokens(self, spared: Path | None = None) -> None:
        """Tidy the pool, if a checkpoint has gone since we wrote our last. It costs a read of every state file."""
        states = self._states()
        if self._known_states is not None and self._known_states <= states:
            return
        needed: set[Digest] = set()
        for path in states:
            needed.update(state_file.read_digests(path))
        sharers = {path.parent / checkpoint.LINKS_FOLDER for path in states}
        Pool(self._run_dir / checkpoint.POOL_FOLDER).tidy(needed, self._written, sharers, spared)

    def _states(self) -> set[Path]:
        """Every state file of the run, also in a checkpoint that the user has renamed."""
        return set(self._run_dir.glob(f"*/{checkpoint.STATE_FILES}"))


@contextmanager
def _freeing_space() -> Iterator[None]:
    """Turn a failure into a warning. It harms no checkpoint, so training can go on."""
    try:
        yield
    except (RetainError, OSError) as error:
        logger.warning("The space of old kept responses was not freed: %s", error)
