"""The prompts of a run: those that it trains on, and those that it protects."""

from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from retain_grpo.data.keys import PromptIdentity
from retain_grpo.data.prompts import Dataset, KeyedDataset, PromptTable
from retain_grpo.training.config.checks import check_dataset
from retain_grpo.training.config.options import Options
from retain_grpo.util.errors import RetainError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

DatasetRow = dict[str, Any]


class RunData:
    """A prompt may be both trained on and protected."""

    def __init__(self, training: KeyedDataset, protected: KeyedDataset | None) -> None:
        self.training = training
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
        if len(training) < config.data.train_batch_size:
            raise RetainError(
                f"The training data has {len(training)} rows. Lower data.train_batch_size to that or less."
            )
        check_dataset(config, training)
        if not options.memory.protect_files:
            return cls(training, None)

        from verl.utils.dataset.rl_dataset import get_dataset_class

        try:
            rows = get_dataset_class(config.data)(
                data_files=options.memory.protected_paths,
                tokenizer=tokenizer,
                processor=processor,
                config=config.data,
                max_samples=-1,
            )
            protected = KeyedDataset(rows, PromptTable.of_dataset(rows, config.data, beside=training.table))
            check_dataset(config, protected)
        except Exception as error:  # the dataset class may be the user's own
            raise RetainError(f"Cannot use algorithm.protect_files: {error}") from error
        if not len(protected):
            raise RetainError("algorithm.protect_files hold no prompt within data.max_prompt_length. Raise that.")
        return cls(training, protected)

    def row(self, key: str) -> DatasetRow:
        """The prompt as verl's loader would give it."""
        if key in self.training.table.first_row:
            return self.training.row_of(key)
        assert self._protected is not None, f"{key} is in none of the run's files"
        # verl collates a batch column by column, so every row must have the training data's columns.
        row = self._protected.row_of(key)
        return {name: row.get(name) for name in self.training.row_fields}
