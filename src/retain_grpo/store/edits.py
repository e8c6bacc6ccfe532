"""A checkpoint's kept responses, opened by a user: finding the checkpoint, and edits that can be undone."""

from collections.abc import Container
from itertools import count, takewhile
from pathlib import Path

from retain_grpo.core.kept import KeptResponses
from retain_grpo.store import checkpoint, state_file
from retain_grpo.store.catalogue import Catalogue
from retain_grpo.store.checkpoint import Opened
from retain_grpo.store.pool import Pool
from retain_grpo.store.run_folder import lock_run
from retain_grpo.store.segment import name_held
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import copy_file
from retain_grpo.util.lock import Lock
from retain_grpo.util.types import PromptKey


def find_checkpoint(path: Path) -> Path:
    """The checkpoint that a user means by `path`: a checkpoint, a `trainer.default_local_dir` or the demo's folder.

    Of a run, it is the one whose memory a restart would take.
    """
    path = path.expanduser().absolute()
    if not path.is_dir():
        raise RetainError(f"{path} is not a folder. Give a run's trainer.default_local_dir, or a checkpoint in it.")
    if checkpoint.holds_memory(path):
        return path
    for run_dir in (path, path / "checkpoints"):
        if found := checkpoint.latest_with_state(run_dir, checkpoint.marked_step(run_dir)):
            return found
    if others := sorted(each.parent.name for each in path.glob(f"*/{checkpoint.STATE_FILE}")):
        raise RetainError(f"A restart would take no checkpoint of {path}. Name one, such as {path / others[-1]}.")
    raise RetainError(f"{path} is not a checkpoint of a run with a memory, and holds none.")


def find_bank(path: Path) -> Path:
    """The bank file that a user means by `path`: that file, an import, or a folder that `find_checkpoint` takes."""
    path = path.expanduser().absolute()
    return find_checkpoint(path) / checkpoint.BANK_FILE if path.is_dir() else path


def find_run(path: Path) -> Path:
    """The folder of the run that a user means by `path`, as in `find_checkpoint`. It need have no checkpoint left."""
    path = path.expanduser().resolve()
    candidates = [path.parent] if checkpoint.holds_memory(path) else [path, path / "checkpoints"]
    for run_dir in candidates:
        if (run_dir / checkpoint.POOL_FOLDER).is_dir():
            return run_dir
    raise RetainError(
        f"{candidates[0]} has no {checkpoint.POOL_FOLDER} folder. Give a run's trainer.default_local_dir."
    )


def locked(folder: Path) -> Lock:
    """Lock a checkpoint's run, from reading to `commit`. A run that is training would never see the edit."""
    return lock_run(folder.resolve().parent)


def commit(opened: Opened, removed: Container[PromptKey]) -> Path:
    """Store the edited `opened.kept`, and return the file that holds the original.

    A protected prompt among the `removed` will be sampled again.
    """
    path = opened.folder / checkpoint.STATE_FILE
    original = _original(opened.folder, len(_originals(opened.folder)) + 1)
    if state_file.read_header(path)["version"] == 1:  # it held its own tokens, and must still stand alone
        Pool(opened.folder / checkpoint.POOL_FOLDER).add(name_held(opened.kept))
    copy_file(path, original)
    try:
        state_file.write(path, opened.bank.step, opened.state.without_samples_of(removed), opened.kept)
    except OSError:
        original.unlink()  # or the next `undo` would take back nothing
        raise
    return original


def undo(folder: Path) -> None:
    """Take back the latest edit."""
    with locked(folder):
        originals = _originals(folder)
        if not originals:
            raise RetainError(f"{folder} has not been edited.")
        originals[-1].replace(folder / checkpoint.STATE_FILE)


def pack(folder: Path) -> int:
    """Copy into a checkpoint the tokens that it lacks, as one of release 0.2.0 does. Returns the bytes added.

    That includes those that `undo` would need. Rotation leaves a packed checkpoint alone.
    """
    checkpoint.read(folder, verify=True)  # so that one that is not whole is refused
    needed = {}
    for path in folder.glob(checkpoint.STATE_FILES):
        needed.update(dict.fromkeys(state_file.read_digests(path)))
    own = Catalogue(checkpoint.own_folders(folder))
    missing = [digest for digest in needed if not own.has_whole(digest)]
    packed = Pool(folder / checkpoint.POOL_FOLDER)
    packed.write(Catalogue(checkpoint.shared_folders(folder)).records(missing))
    packed.folder.mkdir(exist_ok=True)
    return packed.written


def repair(folder: Path) -> int:
    """Drop the responses whose tokens are damaged or missing, and return their number."""
    with locked(folder):
        found = checkpoint.salvage(folder, KeptResponses(), verify=True)
        if found.lost:
            commit(found, set(found.lost))
    return len(found.lost)


def _original(folder: Path, edit: int) -> Path:
    return folder / checkpoint.STATE_FILES.replace("*", f".before_edit_{edit}")


def _originals(folder: Path) -> list[Path]:
    """The state files that edits have left, oldest first."""
    return list(takewhile(Path.exists, (_original(folder, edit) for edit in count(1))))
