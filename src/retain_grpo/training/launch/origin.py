"""What a run's memory starts from: nothing, a bank, its own checkpoint, or an earlier stage."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.rewards import RewardScale
from retain_grpo.store import checkpoint, provenance
from retain_grpo.store.starting_bank import count_covered, log_fit, open_bank
from retain_grpo.training.config.options import Options
from retain_grpo.training.config.resumed import log_changed_settings
from retain_grpo.training.config.run_data import RunData
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Origin:
    """Where a run begins."""

    resumed: Path | None = None  # the checkpoint that verl loads
    earlier_run: Path | None = None  # the folder of the run that our state came from
    state: checkpoint.State = field(default_factory=checkpoint.State)
    continues_history: bool = False  # whether the memory is that of the resumed run
    needs_pre_init: bool = True

    @property
    def step(self) -> int:
        """The step that training goes on from: that of the resumed checkpoint, or 0."""
        return 0 if self.resumed is None else checkpoint.step_of(self.resumed)


def restore(
    memory: PromptMemory,
    config: DictConfig,
    options: Options,
    data: RunData,
    scale: RewardScale,
    tokenizer: "PreTrainedTokenizerBase | None",
) -> Origin:
    """Fill an empty memory's bank and kept responses. A checkpoint's memory wins over `memory_bank_init_path`."""
    memory.kept.set_bound(None)  # until the run knows which prompts are protected
    resumed = _folder_to_resume(config.trainer)
    if resumed is not None and (source := _memory_to_resume(resumed)):
        state, covered = _restore_checkpoint(memory, source, data, tokenizer)
        log_changed_settings(config, state, source)
        return Origin(resumed, resumed.parent, state, continues_history=True, needs_pre_init=not covered)
    if resumed is not None:
        logger.warning("%s holds no memory, so the memory starts at step %d.", resumed, checkpoint.step_of(resumed))
    if not options.start.memory_bank_init_path:
        return Origin(resumed)

    path = Path(options.start.memory_bank_init_path).expanduser()
    if not path.exists():
        raise RetainError(f"algorithm.memory_bank_init_path names {path}, which does not exist.")
    if not path.is_dir():
        stored = open_bank(path, data.training.table, scale)
        count_covered(stored, data.training.table, path)
        _absorb(memory.bank, stored, path, data)
        return Origin(resumed)
    if not checkpoint.holds_memory(path):
        raise RetainError(
            f"memory_bank_init_path names the folder {path}, which has no {checkpoint.BANK_FILE}. Give a global_step_N "
            "folder of a run with a memory. To protect a stage that had none, name its data in algorithm.protect_files."
        )
    state, _ = _restore_checkpoint(memory, path, data, tokenizer)
    # That run's history, schedule and random state stay its own.
    return Origin(resumed, path.absolute().parent, checkpoint.State(sampled=state.sampled, scorer=state.scorer))


def _folder_to_resume(trainer: DictConfig) -> Path | None:
    """The checkpoint that verl is about to load. verl does not say, and we want to know before the model loads."""
    from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

    found = None
    if trainer.resume_mode == "resume_path":
        found = trainer.resume_from_path
        if not (found and Path(found).is_dir()):
            raise RetainError(f"trainer.resume_from_path must name a checkpoint folder, not {found!r}.")
    elif trainer.resume_mode == "auto":
        found = find_latest_ckpt_path(trainer.default_local_dir)
    return Path(found).absolute() if found else None


def _memory_to_resume(resumed: Path) -> Path | None:
    """Steps with no memory in between do not cost the one that the run had before them."""
    if checkpoint.holds_memory(resumed):
        return resumed
    earlier = checkpoint.latest_with_state(resumed.parent, up_to=checkpoint.step_of(resumed))
    if earlier is not None:
        logger.warning(
            "%s was saved with no memory, so the memory goes on from %s, and knows nothing of the steps between. To "
            "start a new one, resume from a copy of the checkpoint in another folder.",
            resumed,
            earlier,
        )
    return earlier


def _restore_checkpoint(
    memory: PromptMemory, folder: Path, data: RunData, tokenizer: "PreTrainedTokenizerBase | None"
) -> tuple[checkpoint.State, int]:
    """Returns the rest of the checkpoint's state, and how many training prompts its bank holds."""
    stored, state = checkpoint.load(folder, memory.kept)
    if tokenizer is not None:  # `doctor` has none
        _check_tokenizer(memory, folder, state, tokenizer)
    covered = _absorb(memory.bank, stored, folder / checkpoint.BANK_FILE, data)

    trained = data.training.table.prompts
    others = [key for key in stored if key not in trained]
    if others:
        kept = sum(key in memory.kept for key in others)
        anchored = memory.settings.anchor_strength > 0
        logger.info(
            "Carrying along %d prompts that are not in the training data, %d of them with a kept response. %s",
            len(others),
            kept,
            "Those are protected." if anchored else "To protect those, use +preset=anchor or set anchor_weight.",
        )
        if anchored and not kept and not data.protected_keys:
            logger.warning("%s kept no response to them, so none is protected. Set algorithm.protect_files.", folder)
    return state, covered


def _check_tokenizer(
    memory: PromptMemory, folder: Path, state: checkpoint.State, tokenizer: "PreTrainedTokenizerBase"
) -> None:
    if state.tokenizer is not None:
        differs = state.tokenizer != provenance.describe_tokenizer(tokenizer)
    else:  # version 1 did not record it
        differs = any(memory.kept[key].prompt_ids.max() >= len(tokenizer) for key in memory.kept)
        if len(memory.kept) and not differs:
            logger.warning("%s does not record its tokenizer. Its kept responses need the same one.", folder)
    if differs:
        raise RetainError(
            f"{folder} was made with another tokenizer, so its kept responses would be nonsense to this model. To take "
            f"only its means, set memory_bank_init_path to its {checkpoint.BANK_FILE}. To protect its prompts, name "
            "their files in algorithm.protect_files."
        )


def _absorb(bank: PromptMemoryBank, stored: PromptMemoryBank, path: Path, data: RunData) -> int:
    covered = log_fit(stored, path, data.training.table.keys, bank.measured_with)
    bank.absorb(stored)
    return covered
