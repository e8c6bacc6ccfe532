"""Our part of a verl checkpoint: the bank, the state around it, and the tokens of its kept responses."""

import math
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponses
from retain_grpo.core.success import SuccessRule
from retain_grpo.store import bank_file, segment, state_file
from retain_grpo.store.catalogue import Catalogue
from retain_grpo.store.run_tokens import RunTokens
from retain_grpo.store.scorer import describe_scorer
from retain_grpo.store.state_file import State, StateFile
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger
from retain_grpo.util.types import PromptKey

BANK_FILE = "prompt_memory_bank.json"
STATE_FILE = "retain_state.npz"
STATE_FILES = "retain_state*.npz"  # with the originals that edits leave
POOL_FOLDER = "kept_responses"  # beside the checkpoints, or inside one that was packed
LINKS_FOLDER = "kept_tokens"  # inside a checkpoint: links to the segments of the pool that it needs
MARKER_FILE = "latest_checkpointed_iteration.txt"  # verl's
_STEP_IN_NAME = re.compile(r"global_step_(\d+)$")


@dataclass(frozen=True)
class Opened:
    """The memory that a checkpoint holds, as far as its tokens allow. `kept` reads those when they are asked for."""

    folder: Path
    bank: PromptMemoryBank
    state: State
    kept: KeptResponses
    lost: Sequence[PromptKey] = ()  # the prompts whose tokens are damaged or missing
    incomplete: bool = False  # whether some of those are missing, as in a copy that has not ended
    damage: Sequence[str] = ()  # a sentence on each damaged file that was met


def step_of(folder: Path) -> int:
    """The step that verl takes a checkpoint for: the N at the end of a name such as `global_step_N`."""
    found = _STEP_IN_NAME.search(folder.name)
    if found is None:
        raise RetainError(
            f"verl cannot resume from {folder}, since it reads the step from the end of the name. Rename the folder so "
            "that it ends in global_step_<number>, as best_global_step_24 does."
        )
    return int(found[1])


def folder_of(run_dir: Path, step: int) -> Path:
    return run_dir / f"global_step_{step}"


def with_state(run_dir: Path) -> list[Path]:
    """The run's checkpoints that hold our state, oldest first."""
    folders = (path.parent for path in run_dir.glob(f"global_step_*/{STATE_FILE}"))
    return sorted((folder for folder in folders if re.fullmatch(r"global_step_\d+", folder.name)), key=step_of)


def marked_step(run_dir: Path) -> int | None:
    """The step of the checkpoint that verl would resume from."""
    marker = run_dir / MARKER_FILE
    text = marker.read_text(errors="replace").strip() if marker.exists() else ""
    return int(text) if text.isdecimal() else None


def latest_with_state(run_dir: Path, up_to: int | None) -> Path | None:
    """The newest checkpoint that holds our state, and is no later than the step `up_to`."""
    folders = [folder for folder in with_state(run_dir) if up_to is None or step_of(folder) <= up_to]
    return folders[-1] if folders else None


def latest_history_segments(run_dir: Path) -> list[str]:
    """The files of the history, according to the checkpoint that verl would resume from."""
    step = marked_step(run_dir)
    folder = None if step is None else latest_with_state(run_dir, step)
    return [] if folder is None else state_file.read_header(folder / STATE_FILE)["history_segments"]


def kept_keys(folder: Path) -> list[PromptKey]:
    """The prompts that a checkpoint keeps a response to. The responses are not read."""
    return state_file.read_header(folder / STATE_FILE)["kept_keys"]


def holds_memory(folder: Path) -> bool:
    """Whether a run with a memory saved the checkpoint. If only one of our files is there, `load` names the other."""
    return (folder / BANK_FILE).exists() or (folder / STATE_FILE).exists()


def is_packed(folder: Path) -> bool:
    """Whether the user has run `kept pack` on the checkpoint, or release 0.1.0 saved it with its tokens inside."""
    if (folder / POOL_FOLDER).is_dir():
        return True
    if (folder / LINKS_FOLDER).is_dir():  # which that release did not make
        return False
    try:
        return state_file.read_header(folder / STATE_FILE)["version"] == 1
    except RetainError:  # so it may be
        return True


def save(folder: Path, bank: PromptMemoryBank, state: State, kept: KeptResponses) -> None:
    """Write a memory into a `global_step_N` folder. From then on `kept` reads its tokens from the run's pool.

    A response whose tokens turn out to be damaged leaves `kept`, with a warning, and its prompt leaves `state.sampled`.
    """
    tokens = RunTokens.of(kept, folder.parent / POOL_FOLDER)
    # The state goes first and comes back last, so a kill never leaves an earlier attempt's beside this bank.
    remove_state(folder)
    tokens.share(folder / LINKS_FOLDER)
    bank.step = step_of(folder)
    bank_file.write(folder / BANK_FILE, bank)
    state_file.write(folder / STATE_FILE, bank.step, state.without_samples_of(tokens.lost), kept)


def remove_state(folder: Path) -> None:
    """Remove all of a checkpoint's memory but its bank."""
    # The originals of edits go first, so that a kill leaves none that a later rotation would overlook.
    for path in sorted(folder.glob(STATE_FILES), key=lambda path: path.name == STATE_FILE):
        path.unlink()
    for name in (LINKS_FOLDER, POOL_FOLDER):
        if (folder / name).exists():
            shutil.rmtree(folder / name)


def own_folders(folder: Path) -> list[Path]:
    """The folders of tokens inside a checkpoint, which go with a copy of it."""
    return [folder / LINKS_FOLDER, folder / POOL_FOLDER]


def shared_folders(folder: Path) -> list[Path]:
    """The pool of a checkpoint's run. Release 0.2.0 put a checkpoint's tokens there alone."""
    # A checkpoint may be a link, with its pool beside the link or beside its target.
    parents = dict.fromkeys([folder.absolute().parent.resolve(), folder.resolve().parent])
    return [parent / POOL_FOLDER for parent in parents]


def load(folder: Path, kept: KeptResponses) -> tuple[PromptMemoryBank, State]:
    """Put a checkpoint's responses into the empty store `kept`, and return the rest of its memory, as `read` does."""
    found = read(folder, kept)
    return found.bank, found.state


def read(folder: Path, kept: KeptResponses | None = None, verify: bool = False) -> Opened:
    """A checkpoint's memory, with its responses in `kept` or a new store. Raises RetainError if any part is missing.

    Only with `verify` are the tokens read now, one response at a time, and damage in them refused. Otherwise a damaged
    response is left out when it is met, which for a state before version 4 is now.
    """
    found = salvage(folder, KeptResponses() if kept is None else kept, verify)
    if found.incomplete or (verify and found.lost):
        cause = " ".join(found.damage[:3]) or (
            f"Their tokens are in neither {folder / LINKS_FOLDER} nor {shared_folders(folder)[-1]}. Release 0.2.0 kept "
            "them only in the second, so if this is a copy of its checkpoint, bring that folder along."
        )
        raise RetainError(f"{len(found.lost)} kept responses of {folder} cannot be read. {cause} {_remedy(folder)}")
    if found.lost:
        logger.warning("%d kept responses are dropped. %s", len(found.lost), " ".join(found.damage[:3]))
    return found


def salvage(folder: Path, kept: KeptResponses, verify: bool) -> Opened:
    """A checkpoint's memory, as `read` gives it, but responses whose tokens cannot be read are left out, and listed."""
    bank = _load_bank(folder)
    if not (folder / STATE_FILE).exists():
        if bank.step is None:  # a precomputed bank, put here by the user
            return Opened(folder, bank, State(), kept)
        raise RetainError(
            f"{folder / STATE_FILE} is missing. It goes when max_actor_ckpt_to_keep removes a checkpoint's weights. "
            f"Use another checkpoint, or only this one's means, in {folder / BANK_FILE}."
        )
    stored = state_file.read(folder / STATE_FILE)
    _check_step(folder, stored, bank)
    if stored.version == 1:  # it had no success rule to choose, and only its bank names the reward function
        stored = replace(stored, state=replace(stored.state, scorer=describe_scorer(bank.measured_with, SuccessRule())))

    catalogue = Catalogue([*own_folders(folder), *shared_folders(folder)], _remedy(folder))
    digests = stored.digests
    missing = catalogue.missing(digests)
    shapes = stored.shapes
    if shapes is None or verify:
        records = catalogue.records(digest for digest in digests if digest not in missing)
        shapes = {digest: segment.decode(record).shape for digest, record in records}
    for digest in missing:
        shapes.pop(digest, None)
    kept.disk = catalogue
    stored.fill(kept, shapes)
    _assume_temperature(kept, bank)
    lost = [key for key, digest in zip(stored.keys, digests, strict=False) if digest not in shapes]
    state = stored.state.without_samples_of(set(lost))
    return Opened(folder, bank, state, kept, lost, bool(missing), list(catalogue.damage.values()))


def _assume_temperature(kept: KeptResponses, bank: PromptMemoryBank) -> None:
    """A state before version 6 records no temperatures. The bank beside it has that of the run which saved both."""
    temperature = bank.measured_with.get("temperature")
    if not isinstance(temperature, int | float):
        return
    for entry in kept.entries():
        if entry.shape.scored and math.isnan(entry.temperature):
            entry.temperature = temperature


def _remedy(folder: Path) -> str:
    return f"To go on without what is lost, run: retain-grpo kept {folder} repair"


def _check_step(folder: Path, stored: StateFile, bank: PromptMemoryBank) -> None:
    """Refuse a state file that was not saved with the bank beside it."""
    if stored.step is None or bank.step is None or stored.step == bank.step:
        return
    path = folder / STATE_FILE
    if stored.version < 4 and stored.step < bank.step:  # steps with no valid reward add nothing to a history
        logger.warning("%s seems to be from step %d, and the bank beside it is from %d.", path, stored.step, bank.step)
        return
    raise RetainError(
        f"{path} was saved at step {stored.step}, and the bank beside it at step {bank.step}, so it does not belong in "
        "this checkpoint. Put the right one back, or use another checkpoint."
    )


def _load_bank(folder: Path) -> PromptMemoryBank:
    path = folder / BANK_FILE
    if not path.exists():
        raise RetainError(
            f"{path} is missing, so the memory cannot go on from this checkpoint. Resume from an earlier one "
            f"(trainer.resume_mode=resume_path), or delete its {STATE_FILE} too, to go on with an earlier memory."
        )
    bank = bank_file.read(path)
    if bank.step is not None and _STEP_IN_NAME.search(folder.name) and bank.step != step_of(folder):
        raise RetainError(f"{path} was saved at step {bank.step}, so it does not belong in this checkpoint.")
    return bank
