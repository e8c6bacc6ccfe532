"""Opens a bank that was made elsewhere, ours or the authors', against the training data."""

from pathlib import Path

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.rewards import RewardScale
from retain_grpo.data.prompts import PromptTable
from retain_grpo.store import bank_file
from retain_grpo.store.indexed_bank import import_indexed_bank, is_indexed_bank
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import read_json
from retain_grpo.util.types import PathLike


def open_bank(path: PathLike, table: PromptTable, scale: RewardScale) -> PromptMemoryBank:
    document = read_json(Path(path).expanduser())
    if is_indexed_bank(document):
        return import_indexed_bank(document, path, list(table.prompts.values()), scale)
    return bank_file.parse(PromptMemoryBank, document, path)


def count_covered(bank: PromptMemoryBank, table: PromptTable, path: PathLike) -> int:
    """How many training prompts the bank holds. None at all is an error."""
    covered = sum(key in bank for key in table.keys)
    if not covered:
        raise RetainError(
            f"{path} holds none of the {len(table.keys)} training prompts. A prompt matches by data_source, index, "
            "text and ground truth, so this bank was made from other data. Make one with `retain-grpo precompute`."
        )
    return covered
