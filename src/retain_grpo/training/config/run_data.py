"""The prompts of a run: those that it trains on, and those that it protects."""

from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from retain_grpo.chats.sample import Chats, sample_chats
from retain_grpo.data.keys import PromptIdentity
from retain_grpo.data.prompts import Dataset, KeyedDataset, PromptTable
from retain_grpo.training.config.data_checks import check_batch_size, check_dataset, single_visit_warning
from retain_grpo.training.config.options import Options
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

DatasetRow = dict[str, Any]


class RunData:
    """A run's training data and its `protect_files`, with every prompt under its key. A prompt may be in both.

    `chats` are those of its `protect_transcripts`.
    """

    def __init__(self, training: KeyedDataset, protected: KeyedDataset | None, chats: Chats | None = None) -> None:
        self.training = training
        self.chats = chats or Chats()
        self.protected_keys = [] if protected is None else protected.table.keys
        self.prompts: dict[str, PromptIdentity] = training.table.prompts | (
            protected.table.prompts if protected else {}
        )
        self._protected = protected

    @classmethod
    def load(
        cls,
        config: DictConfig,
        options: Options,
        dataset: Dataset,
        tokenizer: "PreTrainedTokenizerBase",
        processor: "ProcessorMixin | None",
    ) -> "RunData":
        """Key verl's training `dataset`, read `protect_files` in the same way, and refuse data that cannot work."""
        training = KeyedDataset(dataset, PromptTable.of_dataset(dataset, config.data))
        return cls.checked(config, options, training, tokenizer, processor)

    @classmethod
    def checked(
        cls,
        config: DictConfig,
        options: Options,
        training: KeyedDataset,
        tokenizer: "PreTrainedTokenizerBase | None",
        processor: "ProcessorMixin | None",
    ) -> "RunData":
        """As `load`, for data that has its keys. `doctor` gives no tokenizer, and no rows if it cannot read them."""
        warnings = [*training.table.oddities(), single_visit_warning(config, options, training.table)]
        for message in filter(None, warnings):
            logger.warning(message)
        check_dataset(config, training)
        chats = _read_transcripts(options)
        protected = None
        if options.memory.protect_files:
            protected = _read_protected(config, options.memory.protected_paths, training.table, tokenizer, processor)
        if len(training):
            check_batch_size(config, options, training.table)
        return cls(training, protected, chats)

    def row(self, key: str) -> DatasetRow:
        """The row of a training or protected prompt, as verl's loader would give it."""
        if key in self.training.table.first_row:
            return self.training.row_of(key)
        assert self._protected is not None, f"{key} is in none of the run's files"
        # verl collates a batch column by column, so every row must have the training data's columns.
        row = self._protected.row_of(key)
        return {name: row.get(name) for name in self.training.row_fields}


def _read_transcripts(options: Options) -> Chats:
    """This needs no tokenizer, so `doctor` names the bad rows too."""
    try:
        chats = sample_chats(options.memory.transcript_paths, options.start.protect_max_chats)
    except RetainError as error:
        raise RetainError(f"Cannot use algorithm.protect_transcripts: {error}") from error
    if chats.homes:
        logger.info("algorithm.protect_transcripts: %s", chats.summary("algorithm.protect_max_chats"))
    for warning in chats.warnings():
        logger.warning("algorithm.protect_transcripts: %s", warning)
    return chats


def _read_protected(
    config: DictConfig,
    paths: list[str],
    training: PromptTable,
    tokenizer: "PreTrainedTokenizerBase | None",
    processor: "ProcessorMixin | None",
) -> KeyedDataset:
    """The rows of `protect_files`, read by the class that reads the training data."""
    from verl.utils.dataset.rl_dataset import get_dataset_class

    try:
        rows = get_dataset_class(config.data)(
            data_files=list(paths), tokenizer=tokenizer, processor=processor, config=config.data, max_samples=-1
        )
        protected = KeyedDataset(rows, PromptTable.of_dataset(rows, config.data, beside=training))
        check_dataset(config, protected)
    except RetainError as error:
        raise RetainError(f"Cannot use algorithm.protect_files: {error}") from error
    except Exception as error:  # the dataset class may be the user's own
        raise RetainError(unreadable_message("algorithm.protect_files", error)) from error
    if not len(protected):
        raise RetainError("algorithm.protect_files hold no prompt, or none within data.max_prompt_length.")
    return protected


def unreadable_message(key: str, error: Exception) -> str:
    """What to tell the user when verl's dataset class fails on the files that `key` names."""
    cause = error.__cause__ or error  # `datasets` wraps the error that says why
    return f"Cannot use {key}: verl reads no prompts from there. Is a file empty or damaged? {cause!r}"
